#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "backend.hpp"

namespace bench {

/// A warm input is as the last call left it. A fresh one is written anew before every call.
enum class Buffers : std::uint8_t { warm, fresh };

struct Options {
  std::vector<Collective> collectives;
  std::vector<Buffers> buffers;
  /// In bytes, of the larger of a rank's input and output.
  std::vector<std::size_t> sizes;
  /// Whether all_reduce has an output apart from its input.
  bool out_of_place = false;
  /// How long to measure each case.
  double seconds = 0.2;
  /// If above 0, the seconds of a flag's round trip at which to measure.
  double round_trip = 0;
  /// How many seconds the whole run may lose in waiting for that.
  double patience = 3;
};

/// Throws std::invalid_argument for a bad command line.
Options parse_options(int argc, char** argv);

const char* name_of(Collective collective);
const char* name_of(Buffers buffers);

}  // namespace bench
