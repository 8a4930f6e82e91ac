// Any MPI. Link it with that MPI's library and start it with its mpirun.

#include <mpi.h>

#include "backend.hpp"

namespace bench {
namespace {

// MPI's default error handler ends the job, so there is no status to check.
class Mpi final : public Backend {
 public:
  Mpi() {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void run(const Call& call) override {
    const float* input = call.input.data();
    float* output = call.output.data();
    const auto inputs = static_cast<int>(call.input.size());
    const auto outputs = static_cast<int>(call.output.size());
    switch (call.collective) {
      case Collective::all_reduce:
        MPI_Allreduce(input == output ? MPI_IN_PLACE : input, output, outputs, MPI_FLOAT, MPI_SUM,
                      MPI_COMM_WORLD);
        break;
      case Collective::all_gather:
        MPI_Allgather(input, inputs, MPI_FLOAT, output, inputs, MPI_FLOAT, MPI_COMM_WORLD);
        break;
      case Collective::reduce_scatter:
        MPI_Reduce_scatter_block(input, output, outputs, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        break;
      case Collective::all_to_all:
        MPI_Alltoall(input, inputs / size_, MPI_FLOAT, output, outputs / size_, MPI_FLOAT,
                     MPI_COMM_WORLD);
        break;
      case Collective::broadcast:
        MPI_Bcast(output, outputs, MPI_FLOAT, call.root, MPI_COMM_WORLD);
        break;
    }
  }

  double largest(double value) override {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return value;
  }

 private:
  int rank_ = 0;
  int size_ = 0;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  bench::Mpi backend;
  const int status = bench::run_benchmark(backend, argc, argv);
  if (status != 0) MPI_Abort(MPI_COMM_WORLD, status);
  MPI_Finalize();
  return status;
}
