#include "transport/ucx/devices.hpp"

#include <algorithm>
#include <set>

#include "base/text.hpp"
#include "platform/parsing.hpp"
#include "transport/ucx/ucx.hpp"

namespace closeranks::internal {
namespace {

namespace fs = std::filesystem;

bool is_active(const fs::path& port) { return read_line(port / "state") == "4: ACTIVE"; }

/// The RDMA ports behind an interface, which may be a bond or a VLAN on top of others.
void add_rdma_ports(const fs::path& interface, std::set<std::string>& devices) {
  const int port = whole_number(read_line(interface / "dev_port")).value_or(0) + 1;
  for (const fs::path& device : entries_of(interface / "device/infiniband")) {
    if (is_active(device / "ports" / concat(port))) {
      devices.insert(concat(device.filename().string(), ":", port));
    }
  }
  for (const fs::path& entry : entries_of(interface)) {
    if (entry.filename().string().starts_with("lower_")) add_rdma_ports(entry, devices);
  }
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

std::vector<std::string> ucx_devices(const std::vector<Interface>& own,
                                     const InterfaceChoice& choice, const fs::path& sysfs) {
  std::set<std::string> devices;
  for (const OfferedAddress& offer : addresses_to_offer(own, choice)) {
    if (offer.forwarded != 0 || (choice.text.empty() && offer.to_rendezvous == 0)) continue;
    const std::string& label = std::ranges::find(own, offer.address, &Interface::address)->name;
    const std::string name = label.substr(0, label.find(':'));
    devices.insert(name);
    add_rdma_ports(sysfs / "class/net" / name, devices);
  }
  if (choice.text.empty() && !devices.empty()) {
    for (const std::string& port : active_rdma_ports(sysfs)) devices.insert(port);
  }
  return {devices.begin(), devices.end()};
}

// A container may see a port in sysfs and yet be unable to open it.
bool ucx_has_rdma() { return std::ranges::any_of(active_rdma_ports("/sys"), ucx_drives); }

}  // namespace closeranks::internal
