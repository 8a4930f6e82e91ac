#include "lifecycle/connect.hpp"

#include <algorithm>
#include <map>

#include "base/system.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "control/control_thread.hpp"
#include "platform/interfaces.hpp"
#include "transport/net/network.hpp"
#include "transport/shm/control_block.hpp"
#include "transport/ucx/ucx.hpp"

namespace closeranks::internal {
namespace {

void place_ranks(Roster& roster, const std::vector<Card>& cards) {
  const Card& mine = cards[roster.rank];
  std::map<std::uint64_t, int> machines;
  for (int rank = 0; rank < roster.size(); ++rank) {
    const Card& card = cards[rank];
    if (card.shared_memory != mine.shared_memory || card.fabric != mine.fabric) {
      throw_unfit(roster, rank, "has another CLOSERANKS_TRANSPORT than this rank");
    }
    roster.machines.push_back(machines.emplace(card.address.host, rank).first->second);
    roster.hosts.push_back(mine.shared_memory != 0 ? roster.machines.back() : rank);
  }
  const auto here = std::ranges::count(roster.hosts, roster.hosts[roster.rank]);
  if (here > static_cast<int>(kMostRanksOnHost)) {
    throw Error(
        concat("init: this host has ", here, " ranks, but takes at most ", kMostRanksOnHost));
  }
}

void link_remote_ranks(Roster& roster, const std::vector<Card>& cards,
                       const std::vector<NetworkCard>& theirs) {
  const std::vector<Interface> interfaces = list_interfaces();
  // Without RDMA, UCX is slower than plain TCP.
  const bool use_ucx = cards[roster.rank].fabric == Fabric::ucx ||
                       std::ranges::all_of(theirs, &NetworkCard::has_rdma);
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (roster.hosts[rank] == roster.hosts[roster.rank]) continue;
    const Address& address = cards[rank].address;
    Route route{address.process, Endpoint::get().key_of(address),
                use_ucx ? Fabric::ucx : Fabric::tcp, theirs[rank].port};
    if (roster.machines[rank] == roster.machines[roster.rank]) {
      route.addresses = {IpAddress::parse("127.0.0.1").value()};
    } else {
      route.addresses = addresses_to_try(interfaces, theirs[rank].addresses);
    }
    roster.links[rank] = Network::get().link_to(route);
  }
}

}  // namespace

Card own_card(const Settings& settings) {
  if (settings.fabric == Fabric::ucx) start_ucx();
  return {0, random_word(), settings.shared_memory, settings.fabric, 0, Endpoint::get().address()};
}

NetworkCard own_network_card(const Settings& settings) {
  return {Network::get().port(), settings.fabric == Fabric::automatic && ucx_has_rdma(),
          addresses_to_offer(list_interfaces(), settings.interface)};
}

void throw_unfit(const Roster& roster, int rank, const std::string& why) {
  throw Error(concat("init: rank ", rank, " ", why), {roster.members[rank]});
}

bool are_neighbours(const Card& first, const Card& second) {
  return first.shared_memory != 0 && first.address.host == second.address.host;
}

void locate(Roster& roster, const std::vector<Card>& cards,
            const std::function<std::vector<NetworkCard>()>& network_cards,
            const Patience& patience) {
  place_ranks(roster, cards);
  roster.peers.resize(cards.size());
  roster.links.resize(cards.size());
  if (std::ranges::count(roster.hosts, roster.hosts[roster.rank]) != roster.size()) {
    link_remote_ranks(roster, cards, network_cards());
  }
  for (int rank = 0; rank < roster.size(); ++rank) {
    const Address& address = cards[rank].address;
    if (!roster.links[rank] && !(roster.peers[rank] = Endpoint::get().reach(address, patience))) {
      throw Timeout(
          concat("init timed out after ", patience.timeout().count(), " s waiting for rank ", rank),
          {roster.members[rank]});
    }
    roster.contacts.push_back(
        Envoy::get().introduce(address.process, roster.peers[rank], roster.links[rank]));
  }
}

void locate(Roster& roster, const std::vector<FullCard>& cards, const Patience& patience) {
  std::vector<Card> plain;
  plain.reserve(cards.size());
  for (const FullCard& full : cards) plain.push_back(full.card);
  const auto network_cards = [&] {
    std::vector<NetworkCard> found;
    for (const FullCard& full : cards) {
      if (!full.network) throw_unfit(roster, static_cast<int>(found.size()), "is on no network");
      found.push_back(*full.network);
    }
    return found;
  };
  locate(roster, plain, network_cards, patience);
}

Roster pair_with(const FullCard& mine, const FullCard& other, const Patience& patience) {
  Roster pair{{}, 0, {0, 1}};
  locate(pair, {mine, other}, patience);
  return pair;
}

}  // namespace closeranks::internal
