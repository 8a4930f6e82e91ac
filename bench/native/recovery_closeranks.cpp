// closeranks through its public API. bench/suites/recovery.py starts the ranks.

#include "closeranks/closeranks.hpp"
#include "recovery.hpp"

namespace bench {
namespace {

class ElasticSurvivor final : public Survivor {
 public:
  int rank() const override { return comm_.rank(); }
  int size() const override { return comm_.size(); }

  bool try_sum(std::span<const float> input, std::span<float> output) override {
    try {
      comm_.all_reduce(input, output);
      return true;
    } catch (const closeranks::RankFailure&) {
      return false;
    }
  }

  void shrink() override { comm_ = comm_.shrink(); }

  double largest(double value) override {
    comm_.all_reduce({&value, 1}, {&value, 1}, closeranks::Op::max);
    return value;
  }

 private:
  closeranks::Communicator comm_ = closeranks::init({.elastic = true});
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  bench::ElasticSurvivor survivor;
  return bench::run_recovery(survivor, argc, argv);
}
