#pragma once

#include <string>
#include <vector>

#include "base/socket/ip_address.hpp"

// The host at which this process met its peers. Their links prefer the network that leads there.
namespace closeranks::internal {

/// A name or an address, from the store that this process has used last.
void set_rendezvous_host(const std::string& host);

/// The host that was set, else the one that the launcher's variables name, else this one.
std::string rendezvous_host();
/// Empty if its name does not resolve soon.
std::vector<IpAddress> rendezvous_addresses();

}  // namespace closeranks::internal
