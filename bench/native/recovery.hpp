#pragma once

#include <span>

namespace bench {

/// One rank of a library that survives the death of another.
class Survivor {
 public:
  virtual ~Survivor() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// False if a rank has died.
  virtual bool try_sum(std::span<const float> input, std::span<float> output) = 0;
  /// Goes on without the dead.
  virtual void shrink() = 0;
  /// The largest of the ranks' values.
  virtual double largest(double value) = 0;
};

/// Has rank VICTIM killed amid all-reduces of BYTES, as the command line says, and returns the exit
/// status. The new rank 0 prints "recovery,bytes,microseconds,microseconds": the times from the
/// kill until the last survivor has had an error, and until it has a good result.
int run_recovery(Survivor& survivor, int argc, char** argv);

}  // namespace bench
