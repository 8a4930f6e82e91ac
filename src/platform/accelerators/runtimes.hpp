#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/accelerator_choice.hpp"
#include "platform/accelerators/variables.hpp"

namespace closeranks::internal {

/// The path of the vendor's library, or "". `python_path` is sys.path. Only the places that no
/// variable names are under `root`.
std::string find_runtime(AcceleratorKind kind, const Variables& variables,
                         const std::vector<std::string>& python_path,
                         const std::filesystem::path& root = "/");

/// Whether the vendor's runtime has started in this process, and so has read its variables.
bool runtime_has_started(AcceleratorKind kind, const Variables& variables,
                         const std::filesystem::path& root = "/");

}  // namespace closeranks::internal
