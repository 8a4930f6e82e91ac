#include "base/socket/ip_address.hpp"

#include <arpa/inet.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <future>
#include <memory>

#include "base/descriptor_limit.hpp"
#include "base/system.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kV4Offset = 12;
constexpr std::array<std::uint8_t, kV4Offset> kV4Prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

IpAddress from_v4(const in_addr& raw) {
  IpAddress address;
  std::ranges::copy(kV4Prefix, address.bytes.begin());
  std::memcpy(&address.bytes[kV4Offset], &raw, sizeof raw);
  return address;
}

/// 0 unless `text` is an interface's name or an index.
std::uint32_t parse_scope(const std::string& text) {
  std::uint32_t index = 0;
  const char* end = text.data() + text.size();
  return std::from_chars(text.data(), end, index).ptr == end ? index : if_nametoindex(text.c_str());
}

}  // namespace

std::optional<IpAddress> IpAddress::parse(const std::string& text) {
  if (in_addr raw{}; inet_pton(AF_INET, text.c_str(), &raw) == 1) return from_v4(raw);
  const auto percent = text.find('%');
  IpAddress address;
  if (inet_pton(AF_INET6, text.substr(0, percent).c_str(), &address.bytes) != 1) return {};
  if (percent == std::string::npos) return address;
  address.scope = parse_scope(text.substr(percent + 1));
  return address.link_local() && address.scope != 0 ? std::optional(address) : std::nullopt;
}

std::optional<IpAddress> IpAddress::from_sockaddr(const void* address) {
  const int family = address == nullptr ? 0 : static_cast<const sockaddr*>(address)->sa_family;
  if (family == AF_INET) return from_v4(static_cast<const sockaddr_in*>(address)->sin_addr);
  if (family != AF_INET6) return std::nullopt;
  const auto& raw = *static_cast<const sockaddr_in6*>(address);
  IpAddress result;
  std::memcpy(&result.bytes, &raw.sin6_addr, sizeof bytes);
  if (result.link_local()) result.scope = raw.sin6_scope_id;
  return result;
}

bool IpAddress::v4() const { return std::equal(kV4Prefix.begin(), kV4Prefix.end(), bytes.begin()); }

bool IpAddress::loopback() const { return v4() ? bytes[kV4Offset] == 127 : *this == parse("::1"); }

bool IpAddress::link_local() const { return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80; }

bool IpAddress::unicast() const {
  return v4() ? bytes[kV4Offset] != 0 && bytes[kV4Offset] < 224
              : bytes[0] != 0xff && *this != IpAddress();
}

std::string IpAddress::text() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(v4() ? AF_INET : AF_INET6, &bytes[v4() ? kV4Offset : 0], text.data(), text.size());
  if (scope == 0) return text.data();
  std::array<char, IF_NAMESIZE> name{};
  return concat(text.data(), "%",
                if_indextoname(scope, name.data()) != nullptr ? name.data() : concat(scope));
}

std::string IpAddress::text(std::uint16_t port) const {
  return v4() ? concat(text(), ":", port) : concat("[", text(), "]:", port);
}

SocketAddress::SocketAddress(const IpAddress& address, std::uint16_t port) {
  if (address.v4()) {
    sockaddr_in raw{AF_INET, htons(port)};
    std::memcpy(&raw.sin_addr, &address.bytes[kV4Offset], sizeof raw.sin_addr);
    std::memcpy(&storage, &raw, length = sizeof raw);
  } else {
    sockaddr_in6 raw{AF_INET6, htons(port)};
    std::memcpy(&raw.sin6_addr, address.bytes.data(), sizeof raw.sin6_addr);
    raw.sin6_scope_id = address.scope;
    std::memcpy(&storage, &raw, length = sizeof raw);
  }
}

std::vector<IpAddress> resolve(const std::string& name) {
  if (const auto literal = IpAddress::parse(name)) return {*literal};
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  std::vector<IpAddress> addresses;
  errno = 0;
  if (getaddrinfo(name.c_str(), nullptr, &hints, &found) != 0) {
    note_if_out_of_descriptors(errno);
    return addresses;
  }
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    if (const auto address = IpAddress::from_sockaddr(entry->ai_addr))
      addresses.push_back(*address);
  }
  freeaddrinfo(found);
  return addresses;
}

// The resolver has neither a deadline nor a way to be interrupted.
std::vector<IpAddress> resolve(const std::string& name, const Waiter& waiter) {
  if (const auto literal = IpAddress::parse(name)) return {*literal};
  const auto promise = std::make_shared<std::promise<std::vector<IpAddress>>>();
  auto answer = promise->get_future();
  start_thread("cr-resolve", [promise, name] {
    try {
      promise->set_value(resolve(name));
    } catch (...) {
      promise->set_exception(std::current_exception());
    }
  }).detach();
  while (answer.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
    if (!waiter.pause()) return {};
  }
  waiter.check();  // The resolver may have run out of descriptors.
  return answer.get();
}

}  // namespace closeranks::internal
