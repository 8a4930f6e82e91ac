// closeranks through its public API. Start it with `closeranks run -n N`.

#include "closeranks/closeranks.hpp"

#include "backend.hpp"

namespace bench {
namespace {

class Closeranks final : public Backend {
 public:
  int rank() const override { return comm_.rank(); }
  int size() const override { return comm_.size(); }

  void run(const Call& call) override {
    switch (call.collective) {
      case Collective::all_reduce:
        comm_.all_reduce(call.input, call.output);
        break;
      case Collective::all_gather:
        comm_.all_gather(call.input, call.output);
        break;
      case Collective::reduce_scatter:
        comm_.reduce_scatter(call.input, call.output);
        break;
      case Collective::all_to_all:
        comm_.all_to_all(call.input, call.output);
        break;
      case Collective::broadcast:
        comm_.broadcast(call.input, call.output, call.root);
        break;
    }
  }

  double largest(double value) override {
    comm_.all_reduce({&value, 1}, {&value, 1}, closeranks::Op::max);
    return value;
  }

 private:
  closeranks::Communicator comm_ = closeranks::init();
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  bench::Closeranks backend;
  return bench::run_benchmark(backend, argc, argv);
}
