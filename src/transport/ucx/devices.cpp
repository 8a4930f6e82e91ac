#include "transport/ucx/devices.hpp"

#include <algorithm>
#include <fstream>

#include "transport/ucx/ucx.hpp"

namespace closeranks::internal {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  return entries;
}

bool is_active(const fs::path& port) {
  std::string state;
  std::getline(std::ifstream(port / "state"), state);
  return state == "4: ACTIVE";
}

}  // namespace

std::vector<std::string> active_rdma_ports(const fs::path& sysfs) {
  std::vector<std::string> names;
  for (const fs::path& device : entries_of(sysfs / "class/infiniband")) {
    for (const fs::path& port : entries_of(device / "ports")) {
      if (is_active(port)) {
        names.push_back(device.filename().string() + ":" + port.filename().string());
      }
    }
  }
  std::sort(names.begin(), names.end());
  return names;
}

// A container may see a port in sysfs and yet be unable to open it.
bool ucx_has_rdma() { return std::ranges::any_of(active_rdma_ports("/sys"), ucx_drives); }

}  // namespace closeranks::internal
