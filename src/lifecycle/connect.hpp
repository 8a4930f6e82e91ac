#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/settings.hpp"
#include "base/waiter.hpp"
#include "control/group.hpp"
#include "lifecycle/peer_info.hpp"

// Connects to the ranks that PeerInfos describe, through shared memory or the network.
namespace closeranks::internal {

PeerInfo own_peer_info(const Settings& settings);
/// This starts the process's network listener.
NetAddress own_net_address(const Settings& settings);

/// Throws Error that blames `rank`; `why` completes "rank N ...".
[[noreturn]] void throw_unfit(const Group& group, int rank, const std::string& why);

/// Whether two processes can share memory.
bool are_neighbours(const PeerInfo& first, const PeerInfo& second);

/// Fills in the hosts, peers and links of a group that has its rank and members. `net_addresses` is
/// called only if some rank is remote. A rank that has died is no error here. `probes` is for
/// pair_with().
void locate(Group& group, const std::vector<PeerInfo>& infos,
            const std::function<std::vector<NetAddress>()>& net_addresses, const Waiter& waiter,
            bool probes = false);
void locate(Group& group, const std::vector<FullPeerInfo>& infos, const Waiter& waiter,
            bool probes = false);

/// Connects to one process, as rank 1 of a group in which this one is rank 0. Throws
/// closeranks::Error if it cannot.
Group pair_with(const FullPeerInfo& mine, const FullPeerInfo& other, const Waiter& waiter);

}  // namespace closeranks::internal
