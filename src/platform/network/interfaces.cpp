#include "platform/network/interfaces.hpp"

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <tuple>

#include "base/socket/udp.hpp"
#include "base/system.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

// A host with containers has a link-local address for each, and each costs its peers a dial.
constexpr std::size_t kMostLinkLocal = 4;

/// Every interface has a link-local address, which is of use only if nothing else will do.
bool is_needed(const Interface& entry, const std::vector<Interface>& own) {
  return !entry.address.link_local() || entry.to_rendezvous ||
         std::ranges::none_of(own, [&](const Interface& other) {
           return other.name == entry.name && !other.address.link_local();
         });
}

bool is_named_by(const Interface& entry, const IpAddress& literal) {
  return entry.address.bytes == literal.bytes &&
         (literal.scope == 0 || literal.scope == entry.address.scope);
}

[[noreturn]] void throw_unknown_choice(const std::vector<Interface>& own,
                                       const InterfaceChoice& choice) {
  std::vector<std::string> available;
  for (const Interface& entry : own) {
    if (is_needed(entry, own)) {
      available.push_back(concat(entry.name, " (", entry.address.text(), ")"));
    }
  }
  throw std::invalid_argument(
      concat(choice.variable, " is '", choice.text, "', but this host has ", join(available)));
}

std::vector<OfferedAddress> chosen_addresses(const std::vector<Interface>& own,
                                             const InterfaceChoice& choice) {
  std::vector<OfferedAddress> offered;
  std::vector<OfferedAddress> forwarded;
  bool has_names = false;
  bool has_own_literal = false;
  std::string words = choice.text;
  std::ranges::replace(words, ',', ' ');
  std::istringstream items(words);
  std::uint16_t position = 0;
  for (std::string item; items >> item; ++position) {
    const auto literal = IpAddress::parse(item);
    has_names |= !literal;
    for (const Interface& entry : own) {
      if (literal ? !is_named_by(entry, *literal) : entry.name != item || !is_needed(entry, own)) {
        continue;
      }
      has_own_literal |= literal.has_value();
      if (std::ranges::count(offered, entry.address, &OfferedAddress::address) == 0) {
        offered.push_back({entry.address, position, entry.to_rendezvous});
      }
    }
    if (literal && literal->unicast() && !literal->loopback() && !literal->link_local()) {
      forwarded.push_back({*literal, position, 0, 1});
    }
  }
  if (offered.empty() && (has_names || forwarded.empty())) throw_unknown_choice(own, choice);
  // One list may hold the addresses of all hosts, and then the others are not forwarded here.
  if (!has_own_literal) offered.insert(offered.end(), forwarded.begin(), forwarded.end());
  return offered;
}

/// The scopes in which a peer's link-local address may lie, likeliest first.
std::vector<std::uint32_t> likely_scopes(const std::vector<Interface>& own) {
  std::vector<Interface> entries = own;
  std::erase_if(entries, [](const Interface& entry) { return !entry.address.link_local(); });
  std::ranges::stable_sort(entries, {}, [&](const Interface& entry) {
    return std::pair(!entry.to_rendezvous, !is_needed(entry, own));
  });
  std::vector<std::uint32_t> scopes;
  for (const Interface& entry : entries) {
    if (scopes.size() < kMostLinkLocal && std::ranges::count(scopes, entry.address.scope) == 0) {
      scopes.push_back(entry.address.scope);
    }
  }
  return scopes;
}

}  // namespace

bool Interface::shares_subnet_with(const IpAddress& other) const {
  for (std::size_t index = 0; index < mask.bytes.size(); ++index) {
    if (((address.bytes[index] ^ other.bytes[index]) & mask.bytes[index]) != 0) return false;
  }
  return address.v4() == other.v4() && address.scope == other.scope;
}

std::vector<Interface> list_interfaces(const std::vector<IpAddress>& rendezvous) {
  std::vector<IpAddress> sources;
  for (const IpAddress& address : rendezvous) {
    if (const auto source = source_address_for(address)) sources.push_back(*source);
  }
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) throw_system_error("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const auto address = IpAddress::from_sockaddr(entry->ifa_addr);
    const auto mask = IpAddress::from_sockaddr(entry->ifa_netmask);
    if (!address || !mask || (entry->ifa_flags & IFF_UP) == 0) continue;
    interfaces.push_back(
        {entry->ifa_name, *address, *mask, std::ranges::count(sources, *address) != 0});
  }
  return interfaces;
}

std::vector<OfferedAddress> addresses_to_offer(const std::vector<Interface>& own,
                                               const InterfaceChoice& choice) {
  std::vector<OfferedAddress> offered;
  if (!choice.text.empty()) offered = chosen_addresses(own, choice);
  for (const Interface& entry : own) {
    if (choice.text.empty() && !entry.address.loopback() && is_needed(entry, own)) {
      offered.push_back({entry.address, 0, entry.to_rendezvous});
    }
  }
  std::ranges::stable_sort(offered, {}, [](const OfferedAddress& offer) {
    return std::tuple(offer.position, offer.to_rendezvous == 0, offer.address.link_local());
  });
  std::vector<OfferedAddress> kept;
  std::size_t link_local = 0;
  for (const OfferedAddress& offer : offered) {
    if (!offer.address.link_local() || ++link_local <= kMostLinkLocal) kept.push_back(offer);
  }
  return kept;
}

std::vector<IpAddress> addresses_to_try(const std::vector<Interface>& own,
                                        const std::vector<IpAddress>& rendezvous,
                                        const std::vector<OfferedAddress>& offered) {
  std::vector<OfferedAddress> candidates;
  for (OfferedAddress offer : offered) {
    for (const std::uint32_t scope :
         offer.address.link_local() ? likely_scopes(own) : std::vector<std::uint32_t>{0}) {
      offer.address.scope = scope;
      const bool here = offer.address.loopback() ||
                        std::ranges::count(own, offer.address, &Interface::address) != 0;
      if (!here || offer.forwarded != 0) candidates.push_back(offer);
    }
  }
  // Rank 0 may know its own name only as loopback, and then cannot mark the address itself.
  std::ranges::stable_sort(candidates, {}, [&](const OfferedAddress& offer) {
    bool on_rendezvous_subnet = false;
    bool on_a_subnet = false;
    for (const Interface& entry : own) {
      if (!entry.shares_subnet_with(offer.address)) continue;
      on_rendezvous_subnet |= entry.to_rendezvous;
      on_a_subnet = true;
    }
    return std::tuple(offer.position, std::ranges::count(rendezvous, offer.address) == 0,
                      offer.to_rendezvous == 0, !on_rendezvous_subnet, offer.address.link_local(),
                      !on_a_subnet);
  });
  std::vector<IpAddress> addresses;
  addresses.reserve(candidates.size());
  for (const OfferedAddress& offer : candidates) addresses.push_back(offer.address);
  return addresses;
}

}  // namespace closeranks::internal
