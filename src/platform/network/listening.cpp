#include "platform/network/listening.hpp"

#include <algorithm>

#include "base/socket/udp.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "platform/identity.hpp"
#include "platform/network/rendezvous_host.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kTimeToResolveOwnStore{2};
// The kernel's pick may be the job's own port, or be taken on a second address.
constexpr std::size_t kTriesForAnyPort = 32;

/// Ranks start at different places, so that they seldom collide and a newcomer seldom takes the
/// port of a rank that has just died. The ports that a store may be given come last.
std::vector<std::uint16_t> ports_to_try(std::vector<std::uint16_t> allowed) {
  if (allowed.empty()) return std::vector<std::uint16_t>(kTriesForAnyPort, 0);
  const std::size_t plain = allowed.size() - ports_for_stores(allowed).size();
  if (plain > 0) {
    std::rotate(allowed.data(), allowed.data() + random_word() % plain, allowed.data() + plain);
  }
  return allowed;
}

}  // namespace

std::vector<IpAddress> addresses_for_links(const InterfaceChoice& choice) {
  std::vector<IpAddress> addresses;
  if (choice.text.empty()) return addresses;
  for (const auto& offer : addresses_to_offer(list_interfaces(rendezvous_addresses()), choice)) {
    if (offer.forwarded == 0) addresses.push_back(offer.address);
  }
  return addresses;
}

std::vector<IpAddress> addresses_for_job_port(const std::vector<IpAddress>& rendezvous) {
  std::vector<IpAddress> addresses = addresses_for_links(read_settings().interface);
  if (addresses.empty()) return addresses;
  // A host that knows its own name only as loopback cannot tell where the others will look for it.
  const auto only_loopback = [](const std::vector<IpAddress>& list) {
    return !list.empty() && std::ranges::all_of(list, &IpAddress::loopback);
  };
  if (only_loopback(rendezvous) && !only_loopback(addresses)) return {};
  const std::vector<Interface> own = list_interfaces();
  for (const IpAddress& address : rendezvous) {
    const bool here = address.loopback() || std::ranges::count(own, address, &Interface::address);
    const auto local = here ? address : source_address_for(address);
    if (local && std::ranges::count(addresses, *local) == 0) addresses.push_back(*local);
  }
  return addresses;
}

std::vector<IpAddress> addresses_for_store(const std::string& host) {
  if (read_settings().interface.text.empty()) return {};
  const std::vector<IpAddress> named = resolve(host, Waiter(kTimeToResolveOwnStore));
  try {
    // A scheduler may publish the name only later, for any of this host's addresses.
    return named.empty() ? named : addresses_for_job_port(named);
  } catch (const std::invalid_argument&) {
    return {};  // init raises this later, when the store can tell the other ranks.
  }
}

ListeningSocket listen_for_links() {
  const Settings settings = read_settings();
  const std::vector<IpAddress> addresses = addresses_for_links(settings.interface);
  const std::vector<std::uint16_t> reserved = rendezvous_hints().ports;
  for (const std::uint16_t port : ports_to_try(settings.ports)) {
    if (std::ranges::count(reserved, port) != 0) continue;
    ListeningSocket listener = ListeningSocket::on_port(addresses, port);
    if (listener && std::ranges::count(reserved, listener.port()) == 0) return listener;
  }
  if (settings.ports.empty()) throw Error("could not listen on a TCP port: none is free");
  throw Error(concat("none of the ", settings.ports.size(),
                     " ports of CLOSERANKS_PORTS is free; each rank on a host needs one, and the "
                     "job's own port does not count"));
}

}  // namespace closeranks::internal
