#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace bench {

enum class Collective : std::uint8_t {
  all_reduce,
  all_gather,
  reduce_scatter,
  all_to_all,
  broadcast
};

/// broadcast works in place, and by default so does all_reduce: the input is the output.
struct Call {
  Collective collective;
  std::span<const float> input;
  std::span<float> output;
  int root;
};

/// One rank of a library under test.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// The call that is timed. Reductions are sums.
  virtual void run(const Call& call) = 0;
  /// The largest of the ranks' values.
  virtual double largest(double value) = 0;
};

/// Measures what the command line asks for and returns the exit status. Rank 0 prints a line
/// "collective,buffers,bytes,median,p99,flag round trip" for each case, in microseconds.
int run_benchmark(Backend& backend, int argc, char** argv);

}  // namespace bench
