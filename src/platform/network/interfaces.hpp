#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/settings.hpp"
#include "base/socket/ip_address.hpp"

// Which of its addresses a host offers, and in which order it tries those of another.
namespace closeranks::internal {

struct Interface {
  std::string name;
  IpAddress address;
  IpAddress mask;
  /// Whether this host reaches the rendezvous from this address.
  bool to_rendezvous = false;

  bool shares_subnet_with(const IpAddress& other) const;
};

/// One entry for each address of each interface that is up.
std::vector<Interface> list_interfaces(const std::vector<IpAddress>& rendezvous = {});

struct OfferedAddress {
  IpAddress address;
  std::uint16_t position = 0;  ///< Of the item of the InterfaceChoice that names the address.
  std::uint8_t to_rendezvous = 0;
  std::uint8_t forwarded = 0;  ///< The address is not the host's own.
};

/// The addresses at which peers should look for this host, best first: those that `choice` names,
/// or all but loopback. If `choice` names no address of this host, its addresses are taken to be
/// forwarded here. Throws std::invalid_argument if it names nothing of use.
std::vector<OfferedAddress> addresses_to_offer(const std::vector<Interface>& own,
                                               const InterfaceChoice& choice);

/// Another host's addresses: in the order of its choice, and then those on the rendezvous's network
/// first. One that this host has too, such as a container bridge's, cannot lead there and is
/// dropped. A link-local one is listed once for each scope in which it may lie.
std::vector<IpAddress> addresses_to_try(const std::vector<Interface>& own,
                                        const std::vector<IpAddress>& rendezvous,
                                        const std::vector<OfferedAddress>& offered);

}  // namespace closeranks::internal
