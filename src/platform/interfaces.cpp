#include "platform/interfaces.hpp"

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <sstream>
#include <stdexcept>

#include "base/system.hpp"
#include "base/text.hpp"

namespace closeranks::internal {

bool Interface::shares_subnet_with(const IpAddress& other) const {
  for (std::size_t index = 0; index < mask.bytes.size(); ++index) {
    if (((address.bytes[index] ^ other.bytes[index]) & mask.bytes[index]) != 0) return false;
  }
  return address.v4() == other.v4();
}

std::vector<Interface> list_interfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw_system_error("list the network interfaces");
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const auto address = IpAddress::from_sockaddr(entry->ifa_addr);
    const auto mask = IpAddress::from_sockaddr(entry->ifa_netmask);
    if (!address || !mask || address->link_local() || (entry->ifa_flags & IFF_UP) == 0) continue;
    interfaces.push_back({entry->ifa_name, *address, *mask});
  }
  freeifaddrs(list);
  return interfaces;
}

std::vector<IpAddress> addresses_to_offer(const std::vector<Interface>& own,
                                          const std::string& choice) {
  std::vector<IpAddress> offered;
  std::vector<std::string> available;
  for (const Interface& interface : own) {
    if (choice.empty() && !interface.address.loopback()) offered.push_back(interface.address);
    available.push_back(concat(interface.name, " (", interface.address.text(), ")"));
  }
  std::string words = choice;
  std::ranges::replace(words, ',', ' ');
  std::istringstream items(words);
  for (std::string item; items >> item;) {
    for (const Interface& interface : own) {
      if (interface.name == item || interface.address == IpAddress::parse(item)) {
        offered.push_back(interface.address);
      }
    }
  }
  if (offered.empty() && !choice.empty()) {
    throw std::invalid_argument(
        concat("CLOSERANKS_INTERFACE is '", choice, "', but this host has ", join(available)));
  }
  return offered;
}

std::vector<IpAddress> addresses_to_try(const std::vector<Interface>& own,
                                        std::vector<IpAddress> offered) {
  std::erase_if(offered, [&](const IpAddress& address) {
    return address.loopback() || std::ranges::find(own, address, &Interface::address) != own.end();
  });
  std::stable_partition(offered.begin(), offered.end(), [&](const IpAddress& address) {
    return std::ranges::any_of(own,
                               [&](const auto& each) { return each.shares_subnet_with(address); });
  });
  return offered;
}

}  // namespace closeranks::internal
