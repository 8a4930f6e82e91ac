#pragma once

#include <string>
#include <vector>

#include "base/socket/tcp.hpp"

namespace closeranks::internal {

struct Interface {
  std::string name;
  IpAddress address;
  IpAddress mask;

  bool shares_subnet_with(const IpAddress& other) const;
};

/// One entry for each address of each interface that is up. IPv6 link-local addresses, which mean
/// nothing on another host, are left out.
std::vector<Interface> list_interfaces();

/// The addresses at which peers should look for this host: those that `choice` names (the value of
/// CLOSERANKS_INTERFACE), or all but loopback. Throws std::invalid_argument if it names none.
std::vector<IpAddress> addresses_to_offer(const std::vector<Interface>& own,
                                          const std::string& choice);

/// Another host's addresses, likeliest first. One that this host has too, such as a container
/// bridge's, cannot lead there and is dropped.
std::vector<IpAddress> addresses_to_try(const std::vector<Interface>& own,
                                        std::vector<IpAddress> offered);

}  // namespace closeranks::internal
