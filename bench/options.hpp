#pragma once

#include <cstddef>
#include <vector>

#include "backend.hpp"

namespace bench {

struct Options {
  Collective collective = Collective::all_reduce;
  /// In bytes, of the larger of a rank's input and output.
  std::vector<std::size_t> sizes;
  /// How long to measure each size.
  double seconds = 0.2;
};

/// Throws std::invalid_argument for a bad command line.
Options parse_options(int argc, char** argv);

const char* name_of(Collective collective);

}  // namespace bench
