#include "platform/accelerators/runtimes.hpp"

#include <algorithm>
#include <fstream>

#include "platform/parsing.hpp"

namespace closeranks::internal {
namespace {

namespace fs = std::filesystem;

/// A runtime that the system's loader finds, unlike libtpu.
struct SystemRuntime {
  std::string library;  ///< A version may follow.
  const char* home_variable;
  std::vector<const char*> folders;
  const char* control_file;  ///< Open from the moment that the runtime starts.
};

SystemRuntime system_runtime(AcceleratorKind kind) {
  if (kind == AcceleratorKind::ascend) {
    return {"libascendcl.so",
            "ASCEND_HOME_PATH",
            {"usr/local/Ascend/cann/lib64", "usr/local/Ascend/ascend-toolkit/latest/lib64"},
            "dev/davinci_manager"};
  }
  if (kind == AcceleratorKind::amd) {
    return {"libamdhip64.so", "ROCM_PATH", {"opt/rocm/lib"}, "dev/kfd"};
  }
  return {"libcuda.so.1", "", {"usr/lib/wsl/lib", "usr/local/nvidia/lib64"}, "dev/nvidiactl"};
}

bool is_file(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_regular_file(path, unreadable);
}

std::string find_libtpu(const Variables& variables, const std::vector<std::string>& python_path) {
  if (const auto path = variables.value("TPU_LIBRARY_PATH"); path && is_file(*path)) return *path;
  for (const std::string& folder : python_path) {
    if (const auto path = fs::path(folder) / "libtpu/libtpu.so"; is_file(path)) return path;
  }
  return "";
}

bool libtpu_is_mapped(const Variables& variables) {
  std::error_code missing;
  const std::string chosen =
      fs::canonical(variables.value("TPU_LIBRARY_PATH").value_or(""), missing);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.ends_with("/libtpu.so") || (!missing && line.ends_with(chosen))) return true;
  }
  return false;
}

}  // namespace

std::string find_runtime(AcceleratorKind kind, const Variables& variables,
                         const std::vector<std::string>& python_path, const fs::path& root) {
  if (kind == AcceleratorKind::tpu) return find_libtpu(variables, python_path);
  const SystemRuntime runtime = system_runtime(kind);
  std::vector<fs::path> folders;
  for (const auto& folder : split_list(variables.value("LD_LIBRARY_PATH").value_or(""), ':')) {
    folders.emplace_back(folder);
  }
  if (const auto home = variables.value(runtime.home_variable)) {
    for (const char* folder : {"lib64", "lib"}) folders.push_back(fs::path(*home) / folder);
  }
  for (const char* folder : runtime.folders) folders.push_back(root / folder);
  for (const char* folder :
       {"usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib64", "usr/lib"}) {
    folders.push_back(root / folder);
  }
  for (const fs::path& folder : folders) {
    for (const fs::path& entry : entries_of(folder)) {
      if (entry.filename().string().starts_with(runtime.library) && is_file(entry)) return entry;
    }
  }
  return "";
}

bool runtime_has_started(AcceleratorKind kind, const Variables& variables, const fs::path& root) {
  if (kind == AcceleratorKind::tpu) return libtpu_is_mapped(variables);
  // Importing a framework maps these libraries long before they start.
  const fs::path control_file = root / system_runtime(kind).control_file;
  return std::ranges::any_of(entries_of("/proc/self/fd"), [&](const fs::path& descriptor) {
    std::error_code closed;
    return fs::read_symlink(descriptor, closed) == control_file;
  });
}

}  // namespace closeranks::internal
