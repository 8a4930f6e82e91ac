#include "transport/ucx/devices.hpp"

#include <algorithm>

#include "platform/parsing.hpp"
#include "transport/ucx/ucx.hpp"

namespace closeranks::internal {
namespace {

namespace fs = std::filesystem;

bool is_active(const fs::path& port) { return read_line(port / "state") == "4: ACTIVE"; }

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
