#include "communicator/forming.hpp"

#include <algorithm>
#include <cstring>

#include "base/patience.hpp"
#include "base/settings.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "collectives/validate.hpp"
#include "rendezvous/roll_call.hpp"

namespace closeranks::internal {
namespace {

/// What a rank leaves in the store. The version stays first in every release.
struct Card {
  std::uint64_t version;
  std::uint64_t size;
  std::uint64_t communicator;  ///< Rank 0's names the new communicator.
  Address address;
};

[[noreturn]] void throw_died(const Roster& roster, int rank) {
  throw RankFailure(concat("init failed: rank ", rank, " died or exited"), {roster.members[rank]});
}

[[noreturn]] void throw_late(const Roster& roster, int rank, const Patience& patience) {
  throw Timeout(
      concat("init timed out after ", patience.timeout().count(), " s waiting for rank ", rank),
      {roster.members[rank]});
}

Card read_card(const std::string& text, const Card& mine, const Roster& roster, int rank) {
  Card card{};
  std::memcpy(&card, text.data(), std::min(text.size(), sizeof card));
  const auto refuse = [&](const std::string& why) {
    throw Error(concat("init: rank ", rank, " ", why), {roster.members[rank]});
  };
  if (card.version != mine.version || text.size() != sizeof card) {
    refuse(concat("runs an incompatible version of closeranks: its protocol is ", card.version,
                  " and ours is ", mine.version));
  }
  if (card.size != mine.size) refuse(concat("expects ", card.size, " ranks, not ", mine.size));
  if (card.address.host != mine.address.host) {
    refuse("is on another host or in another network namespace; all ranks must share one");
  }
  return card;
}

Fd share_segment(const Roster& roster, const Patience& patience) {
  Endpoint& endpoint = Endpoint::get();
  if (roster.rank != 0) {
    while (true) {
      if (Fd segment = endpoint.take_segment(roster.id)) return segment;
      if (roster.peers[0]->dead()) throw_died(roster, 0);
      if (!patience.pause()) throw_late(roster, 0, patience);
    }
  }
  Fd segment = create_shared_memory("closeranks", Segment::bytes(roster.peers.size()));
  for (int rank = 1; rank < std::ssize(roster.peers); ++rank) {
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
  auto engine = std::make_shared<Engine>(std::move(roster), segment, patience.timeout(), isa);
  engine->run({Collective::init}, Mode::blocking);
  return engine;
}

Isa check_can_join(int rank, std::size_t size, Seconds timeout) {
  validate_timeout(timeout);
  if (size > kMostRanksOnHost) {
    throw std::invalid_argument(
        concat("got ", size, " ranks, but a host takes at most ", kMostRanksOnHost));
  }
  validate_rank(rank, static_cast<int>(size), "rank");
  return choose_isa(read_settings().isa);
}

std::shared_ptr<Engine> join(Store* store, int rank, std::vector<int> members,
                             const Patience& patience, Isa isa) {
  Endpoint& endpoint = Endpoint::get();
  const Card mine{kProtocolVersion, members.size(), random_word(), endpoint.address()};
  std::vector<std::string> cards{std::string(reinterpret_cast<const char*>(&mine), sizeof mine)};
  if (members.size() > 1) cards = call_the_roll(*store, rank, members, cards[0], patience);

  Roster roster{{}, rank, std::move(members), std::vector<std::shared_ptr<Peer>>(cards.size())};
  std::vector<Card> parsed;
  parsed.reserve(cards.size());
  for (const std::string& text : cards) {
    parsed.push_back(read_card(text, mine, roster, static_cast<int>(parsed.size())));
  }
  roster.id = {parsed[0].communicator, 0};
  for (int other = 0; other < std::ssize(parsed); ++other) {
    const auto reached = endpoint.reach(parsed[other].address, patience, roster.peers[other]);
    if (reached == Endpoint::Reached::dead) throw_died(roster, other);
    if (reached == Endpoint::Reached::timed_out) throw_late(roster, other, patience);
  }
  return form(std::move(roster), patience, isa);
}

}  // namespace

std::shared_ptr<Engine> join_through(Store& store, int rank, std::vector<int> members,
                                     Seconds timeout) {
  const Isa isa = check_can_join(rank, members.size(), timeout);
  return join(&store, rank, std::move(members), Patience(timeout), isa);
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
  for (const int rank : ranks) {
    roster.members.push_back(parent.roster().members[rank]);
    roster.peers.push_back(parent.roster().peers[rank]);
  }
  return form(std::move(roster), Patience(parent.health().timeout()), parent.isa());
}

}  // namespace closeranks::internal
