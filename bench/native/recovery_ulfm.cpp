// An MPI with ULFM. Compile it with that MPI's mpicxx and start it with its mpirun.

#include <mpi.h>
#if __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

#include <stdexcept>

#include "recovery.hpp"

namespace bench {
namespace {

// It skips MPIX_Comm_agree, which a program would need for the survivors to fail on the same call.
class UlfmSurvivor final : public Survivor {
 public:
  UlfmSurvivor() { MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN); }

  int rank() const override {
    int rank = 0;
    MPI_Comm_rank(comm_, &rank);
    return rank;
  }

  int size() const override {
    int size = 0;
    MPI_Comm_size(comm_, &size);
    return size;
  }

  bool try_sum(std::span<const float> input, std::span<float> output) override {
    return MPI_Allreduce(input.data(), output.data(), static_cast<int>(input.size()), MPI_FLOAT,
                         MPI_SUM, comm_) == MPI_SUCCESS;
  }

  void shrink() override {
    MPIX_Comm_revoke(comm_);
    if (MPIX_Comm_shrink(comm_, &comm_) != MPI_SUCCESS) throw std::runtime_error("shrink failed");
  }

  double largest(double value) override {
    if (MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, comm_) != MPI_SUCCESS) {
      throw std::runtime_error("an all-reduce failed though nobody was killed");
    }
    return value;
  }

 private:
  MPI_Comm comm_ = MPI_COMM_WORLD;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  bench::UlfmSurvivor survivor;
  const int status = bench::run_recovery(survivor, argc, argv);
  if (status != 0) MPI_Abort(MPI_COMM_WORLD, status);
  MPI_Finalize();
  return status;
}
