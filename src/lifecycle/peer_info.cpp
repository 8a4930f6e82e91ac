#include "lifecycle/peer_info.hpp"

#include <algorithm>

#include "base/serialize.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kMostAddresses = 64;

}  // namespace

// The version stays first in every release.
std::string PeerInfo::encode() const {
  Bytes bytes;
  put(bytes, kProtocolVersion);
  put(bytes, *this);
  return std::string(as_text(bytes));
}

PeerInfo PeerInfo::decode(const std::string& text) {
  Reader reader(std::as_bytes(std::span(text)));
  const auto version = reader.get<std::uint64_t>();
  if (version != kProtocolVersion) {
    throw Error(concat("runs an incompatible version of closeranks: its protocol is ", version,
                       " and ours is ", kProtocolVersion));
  }
  return reader.get<PeerInfo>();
}

std::string NetAddress::encode() const {
  Bytes bytes;
  put(bytes, port);
  put(bytes, network_namespace);
  put(bytes, within_namespace);
  put_list(bytes, std::span(addresses).first(std::min(addresses.size(), kMostAddresses)));
  return std::string(as_text(bytes));
}

NetAddress NetAddress::decode(const std::string& text) {
  Reader reader(std::as_bytes(std::span(text)));
  return {reader.get<std::uint16_t>(), reader.get<std::uint64_t>(), reader.get<IpAddress>(),
          reader.get_list<OfferedAddress>()};
}

std::string FullPeerInfo::encode() const {
  return info.encode() + (network ? network->encode() : "");
}

FullPeerInfo FullPeerInfo::decode(const std::string& text) {
  FullPeerInfo full{PeerInfo::decode(text)};
  const std::size_t first_part = full.info.encode().size();
  if (text.size() > first_part) full.network = NetAddress::decode(text.substr(first_part));
  return full;
}

}  // namespace closeranks::internal
