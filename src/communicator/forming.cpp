#include "communicator/forming.hpp"

#include <algorithm>
#include <map>

#include "base/patience.hpp"
#include "base/settings.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "collectives/validate.hpp"
#include "communicator/card.hpp"
#include "platform/interfaces.hpp"
#include "rendezvous/roll_call.hpp"
#include "transport/ucx/ucx.hpp"

namespace closeranks::internal {
namespace {

[[noreturn]] void throw_died(const Roster& roster, int rank) {
  throw RankFailure(concat("init failed: rank ", rank, " died or exited"), {roster.members[rank]});
}

[[noreturn]] void throw_late(const Roster& roster, int rank, const Patience& patience) {
  throw Timeout(
      concat("init timed out after ", patience.timeout().count(), " s waiting for rank ", rank),
      {roster.members[rank]});
}

[[noreturn]] void throw_unfit(const Roster& roster, int rank, const std::string& why) {
  throw Error(concat("init: rank ", rank, " ", why), {roster.members[rank]});
}

template <class Kind>
std::vector<Kind> swap_cards(Store& store, int round, const Roster& roster, const Kind& mine,
                             const Patience& patience) {
  if (roster.size() == 1) return {mine};
  std::vector<Kind> cards;
  for (const std::string& text :
       call_the_roll(store, round, roster.rank, roster.members, mine.encode(), patience)) {
    try {
      cards.push_back(Kind::decode(text));
    } catch (const Error& error) {
      throw_unfit(roster, static_cast<int>(cards.size()), error.what());
    }
  }
  return cards;
}

void locate_ranks(Roster& roster, const std::vector<Card>& cards) {
  const Card& mine = cards[roster.rank];
  std::map<std::uint64_t, int> machines;
  for (int rank = 0; rank < roster.size(); ++rank) {
    const Card& card = cards[rank];
    if (card.size != mine.size) {
      throw_unfit(roster, rank, concat("expects ", card.size, " ranks, not ", mine.size));
    }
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

void link_remote_ranks(Roster& roster, const std::vector<Card>& cards, Store& store,
                       const Settings& settings, const Patience& patience) {
  const std::vector<Interface> interfaces = list_interfaces();
  const bool has_rdma = settings.fabric == Fabric::automatic && ucx_has_rdma();
  Network& network = Network::get();
  const NetworkCard mine{network.port(), has_rdma,
                         addresses_to_offer(interfaces, settings.interface)};
  const std::vector<NetworkCard> theirs = swap_cards(store, 1, roster, mine, patience);
  // Without RDMA, UCX is slower than plain TCP.
  const bool use_ucx =
      settings.fabric == Fabric::ucx || std::ranges::all_of(theirs, &NetworkCard::has_rdma);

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
    roster.links[rank] = network.link_to(route);
  }
}

Fd share_segment(const Roster& roster, const Patience& patience) {
  Endpoint& endpoint = Endpoint::get();
  std::vector<int> neighbours;
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (roster.peers[rank]) neighbours.push_back(rank);
  }
  const int leader = neighbours.front();
  while (roster.rank != leader) {
    if (Fd segment = endpoint.take_segment(roster.id)) return segment;
    if (roster.peers[leader]->dead()) throw_died(roster, leader);
    if (!patience.pause()) throw_late(roster, leader, patience);
  }
  Fd segment = create_shared_memory("closeranks", Segment::bytes(neighbours.size()));
  for (const int rank : std::span(neighbours).subspan(1)) {
    const Peer& peer = *roster.peers[rank];
    // The barrier reports a dead peer, and to all ranks.
    while (!endpoint.send_segment(peer, roster.id, segment) && !peer.dead()) {
      if (!patience.pause()) throw_late(roster, rank, patience);
    }
  }
  return segment;
}

std::shared_ptr<Engine> form(Roster roster, const Patience& patience, Isa isa) {
  const Fd segment = share_segment(roster, patience);
  auto engine = Engine::make(std::move(roster), segment, patience.timeout(), isa);
  const Work barrier = engine->run({Collective::init}, Mode::async);
  try {
    while (!barrier.wait(kInterruptInterval)) patience.check();
  } catch (const std::exception& error) {
    engine->abort(concat("failed in init: ", error.what()));
    throw;
  }
  return engine;
}

}  // namespace

std::shared_ptr<Engine> join_through(Store& store, int rank, std::vector<int> members,
                                     Seconds timeout) {
  validate_timeout(timeout);
  validate_rank(rank, static_cast<int>(members.size()), "rank");
  const Settings settings = read_settings();
  const Isa isa = choose_isa(settings.isa);
  if (settings.fabric == Fabric::ucx) start_ucx();
  const Patience patience(timeout);
  Endpoint& endpoint = Endpoint::get();

  Roster roster{{}, rank, std::move(members)};
  const Card mine{roster.members.size(), random_word(), settings.shared_memory, settings.fabric,
                  endpoint.address()};
  const std::vector<Card> cards = swap_cards(store, 0, roster, mine, patience);
  roster.id = {cards[0].communicator, 0};
  locate_ranks(roster, cards);
  roster.peers.resize(cards.size());
  roster.links.resize(cards.size());
  if (std::ranges::count(roster.hosts, roster.hosts[rank]) != roster.size()) {
    link_remote_ranks(roster, cards, store, settings, patience);
  }
  for (int other = 0; other < roster.size(); ++other) {
    if (roster.links[other]) continue;
    const auto reached = endpoint.reach(cards[other].address, patience, roster.peers[other]);
    if (reached == Endpoint::Reached::dead) throw_died(roster, other);
    if (reached == Endpoint::Reached::timed_out) throw_late(roster, other, patience);
  }
  return form(std::move(roster), patience, isa);
}

std::shared_ptr<Engine> split(Engine& parent, std::optional<std::int64_t> color, std::int64_t key) {
  struct Wish {
    std::int64_t joins;
    std::int64_t color;
    std::int64_t key;
    std::uint64_t communicator;
  };
  const Wish mine{color.has_value(), color.value_or(0), key, random_word()};
  std::vector<Wish> wishes(parent.size());
  parent.run({Collective::split, Array(&mine, 1), wishes}, Mode::blocking);
  if (!color) return nullptr;

  std::vector<int> ranks;
  for (int rank = 0; rank < parent.size(); ++rank) {
    if (wishes[rank].joins != 0 && wishes[rank].color == *color) ranks.push_back(rank);
  }
  std::ranges::stable_sort(ranks, {}, [&](int rank) { return wishes[rank].key; });
  Roster roster{{wishes[ranks[0]].communicator, 0},
                static_cast<int>(std::ranges::find(ranks, parent.rank()) - ranks.begin())};
  const Roster& whole = parent.roster();
  for (const int rank : ranks) {
    roster.members.push_back(whole.members[rank]);
    roster.machines.push_back(whole.machines[rank]);
    roster.hosts.push_back(whole.hosts[rank]);
    roster.peers.push_back(whole.peers[rank]);
    roster.links.push_back(whole.links[rank]);
  }
  return form(std::move(roster), Patience(parent.health().timeout()), parent.isa());
}

}  // namespace closeranks::internal
