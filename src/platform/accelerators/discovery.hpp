#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/accelerator_choice.hpp"
#include "platform/accelerators/variables.hpp"

namespace closeranks::internal {

struct Chip {
  std::string model;    ///< A TPU's generation. Empty if unknown.
  std::string address;  ///< On the PCI bus. Empty if unknown.
  std::optional<int> node;
};

/// A host's accelerators of one kind.
struct Accelerators {
  AcceleratorKind kind = AcceleratorKind::tpu;
  std::vector<Chip> chips;
  /// Whether the runtime can be expected to number the chips in this order.
  bool ordered = true;
  /// Those that the kernel lists, but for which there is no device file.
  int unreachable = 0;
  /// The path of the vendor's library. Empty if it was not found.
  std::string runtime;
  /// The variable that hides or renumbers chips, if one is set, and the chips that it leaves.
  std::string restricted_by;
  std::vector<Chip> visible;
};

/// The kinds of which the /sys, /proc and /dev under `root` show any sign, in the order of
/// AcceleratorKind. It only reads files: it opens no device and loads no library.
std::vector<Accelerators> discover_accelerators(const Variables& variables,
                                                const std::vector<std::string>& python_path,
                                                const std::filesystem::path& root = "/");

}  // namespace closeranks::internal
