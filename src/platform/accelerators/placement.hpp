#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "base/accelerator_choice.hpp"
#include "base/text.hpp"

// What all vendors share in the placing of ranks on chips.
namespace closeranks::internal {

/// Whose environment a bootstrap starts from, which decides what a list of visible chips means.
enum class Origin : std::uint8_t {
  launcher,   ///< All ranks of the host inherit it.
  rank,       ///< A list may be this rank's own.
  scheduler,  ///< Ray has given this rank chips of its own.
};

/// The error for ranks that do not fit. It also says how a job can do without the chips.
[[noreturn]] inline void refuse_placement(const std::string& problem, const std::string& fix) {
  throw std::invalid_argument(
      concat(problem, "; ", fix, ". For a job on the CPUs, set ", kAcceleratorSetting, "=none"));
}

}  // namespace closeranks::internal
