#include "lifecycle/connect.hpp"

#include <algorithm>
#include <map>

#include "base/system.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "control/control_thread.hpp"
#include "lifecycle/encryption.hpp"
#include "platform/identity.hpp"
#include "platform/network/listening.hpp"
#include "platform/network/rendezvous_host.hpp"
#include "transport/net/network.hpp"
#include "transport/shm/control_block.hpp"
#include "transport/ucx/ucx.hpp"

namespace closeranks::internal {
namespace {

std::uint64_t key_check_of(const Address& address) {
  const Digest digest = hmac_sha256(bytes_of(Endpoint::get().key_of(address)), "check");
  return Reader(std::as_bytes(std::span(digest))).get<std::uint64_t>();
}

void place_ranks(Group& group, const std::vector<PeerInfo>& infos) {
  const PeerInfo& mine = infos[group.rank];
  std::map<std::uint64_t, int> machines;
  for (int rank = 0; rank < group.size(); ++rank) {
    const PeerInfo& info = infos[rank];
    if (info.shared_memory != mine.shared_memory || info.fabric != mine.fabric) {
      throw_unfit(group, rank, concat("has another CLOSERANKS_TRANSPORT than rank ", group.rank));
    }
    compare_encryption(group, rank, info.encrypt != 0, mine.encrypt != 0);
    if (are_neighbours(mine, info) && info.key_check != key_check_of(info.address))
      throw_unfit(group, rank, concat("has another CLOSERANKS_JOB than rank ", group.rank));
    group.machines.push_back(machines.emplace(info.address.host, rank).first->second);
    group.hosts.push_back(mine.shared_memory != 0 ? group.machines.back() : rank);
  }
  const auto here = std::ranges::count(group.hosts, group.hosts[group.rank]);
  if (here > static_cast<int>(kMostRanksOnHost)) {
    throw Error(
        concat("init: this host has ", here, " ranks, but takes at most ", kMostRanksOnHost));
  }
}

void link_remote_ranks(Group& group, const std::vector<PeerInfo>& infos,
                       const std::vector<NetAddress>& theirs, bool probes) {
  const std::vector<IpAddress> rendezvous = rendezvous_addresses();
  const std::vector<Interface> interfaces = list_interfaces(rendezvous);
  // UCX has no way back to TCP, so only the user chooses it.
  const bool use_ucx = infos[group.rank].fabric == Fabric::ucx;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (group.hosts[rank] == group.hosts[group.rank]) continue;
    const Address& address = infos[rank].address;
    Route route{address.process, Endpoint::get().key_of(address),
                use_ucx ? Fabric::ucx : Fabric::tcp, theirs[rank].port};
    if (!group.elastic) route.opening = probes ? Opening::to_probe : Opening::on_demand;
    if (theirs[rank].network_namespace == theirs[group.rank].network_namespace) {
      route.addresses = {theirs[rank].within_namespace};
    } else {
      route.addresses = addresses_to_try(interfaces, rendezvous, theirs[rank].addresses);
    }
    group.links[rank] = Network::get().link_to(route);
  }
}

}  // namespace

PeerInfo own_peer_info(const Settings& settings) {
  check_encryption(settings);
  if (settings.fabric == Fabric::ucx) start_ucx();
  const Address& address = Endpoint::get().address();
  return {0, random_word(), settings.shared_memory, settings.encrypt, settings.fabric,
          0, address,       key_check_of(address)};
}

NetAddress own_net_address(const Settings& settings) {
  if (Network::get().encrypts() != settings.encrypt) {
    throw std::invalid_argument(
        "CLOSERANKS_ENCRYPT has changed since this process's open communicators were made, and all "
        "share the same links");
  }
  const std::vector<IpAddress> chosen = addresses_for_links(settings.interface);
  return {Network::get().port(), network_namespace_id(),
          chosen.empty() ? IpAddress::parse("127.0.0.1").value() : chosen.front(),
          addresses_to_offer(list_interfaces(rendezvous_addresses()), settings.interface)};
}

void throw_unfit(const Group& group, int rank, const std::string& why) {
  throw Error(concat("init: rank ", rank, " ", why), {group.members[rank]});
}

bool are_neighbours(const PeerInfo& first, const PeerInfo& second) {
  return first.shared_memory != 0 && first.address.host == second.address.host;
}

void locate(Group& group, const std::vector<PeerInfo>& infos,
            const std::function<std::vector<NetAddress>()>& net_addresses, const Waiter& waiter,
            bool probes) {
  place_ranks(group, infos);
  group.peers.resize(infos.size());
  group.links.resize(infos.size());
  if (std::ranges::count(group.hosts, group.hosts[group.rank]) != group.size()) {
    link_remote_ranks(group, infos, net_addresses(), probes);
  }
  for (int rank = 0; rank < group.size(); ++rank) {
    const Address& address = infos[rank].address;
    if (!group.links[rank] && !(group.peers[rank] = Endpoint::get().reach(address, waiter))) {
      throw Timeout(
          concat("init timed out after ", waiter.timeout().count(), " s waiting for rank ", rank),
          {group.members[rank]});
    }
    group.liveness.push_back(
        ControlThread::get().introduce(address.process, group.peers[rank], group.links[rank]));
  }
}

void locate(Group& group, const std::vector<FullPeerInfo>& infos, const Waiter& waiter,
            bool probes) {
  std::vector<PeerInfo> plain;
  plain.reserve(infos.size());
  for (const FullPeerInfo& full : infos) plain.push_back(full.info);
  const auto net_addresses = [&] {
    std::vector<NetAddress> found;
    for (const FullPeerInfo& full : infos) {
      if (!full.network) throw_unfit(group, static_cast<int>(found.size()), "is on no network");
      found.push_back(*full.network);
    }
    return found;
  };
  locate(group, plain, net_addresses, waiter, probes);
}

Group pair_with(const FullPeerInfo& mine, const FullPeerInfo& other, const Waiter& waiter) {
  Group pair{{}, 0, {0, 1}};
  locate(pair, {mine, other}, waiter, true);
  return pair;
}

}  // namespace closeranks::internal
