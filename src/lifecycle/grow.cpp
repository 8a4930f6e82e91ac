#include "lifecycle/grow.hpp"

#include <algorithm>
#include <deque>
#include <mutex>
#include <numeric>
#include <set>

#include "base/descriptor_limit.hpp"
#include "base/hash.hpp"
#include "base/text.hpp"
#include "collectives/check/validate.hpp"
#include "control/oob_queue.hpp"
#include "lifecycle/connect.hpp"
#include "lifecycle/create.hpp"
#include "lifecycle/join_grant.hpp"
#include "lifecycle/status/status_server.hpp"
#include "runtime/comm_tree.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kTimeToAnswerMembers{3};

ProcessId process_of(const FullCard& full) { return full.card.address.process; }

/// A newcomer's last knocks lie at the door until the next grow(). By then it may have been evicted
/// for its silence, and to vet it again would stall the job. Each init() makes a new card.
class SpentCards {
 public:
  void add(const std::string& card) {
    const std::lock_guard lock(mutex_);
    constexpr std::size_t kRemembered = 1024;
    hashes_.push_back(hash_text(card));
    if (hashes_.size() > kRemembered) hashes_.pop_front();
  }
  bool contains(const std::string& card) const {
    const std::lock_guard lock(mutex_);
    return std::ranges::count(hashes_, hash_text(card)) != 0;
  }

 private:
  mutable std::mutex mutex_;
  std::deque<std::uint64_t> hashes_;
};

template <class Item>
std::vector<Item> gather_from_all(Engine& engine, const Item& mine) {
  std::vector<Item> all(engine.size());
  engine.run({Collective::grow, Array(&mine, 1), all}, Mode::blocking);
  return all;
}

/// `mine` was written by put_list(). A card that does not decode is another version's.
std::vector<FullCard> gather_cards(Engine& engine, const Bytes& mine,
                                   const std::vector<std::int64_t>& sizes) {
  Bytes all(std::reduce(sizes.begin(), sizes.end()));
  engine.run({Collective::grow, Array(mine.data(), mine.size()),
              Pieces(Array(all.data(), all.size()), 0, sizes)},
             Mode::blocking);
  std::vector<FullCard> cards;
  for (Reader reader(all); !reader.empty();) {
    const std::string text(as_text(reader.take_list()));
    try {
      cards.push_back(FullCard::decode(text));
    } catch (const Error&) {
      continue;
    }
  }
  return cards;
}

/// One call of grow(). All members take the same steps, since they act only on what they gathered.
class Admission {
 public:
  Admission(Engine& old, int count, Seconds timeout, const TakeKnocks& lobby)
      : old_(old), count_(count), patience_(timeout, watch_descriptors()), lobby_(lobby) {
    for (const auto& contact : old.roster().contacts) members_.insert(contact->process);
  }

  /// Null if nobody came.
  std::shared_ptr<Engine> run() {
    while (true) {
      const bool expired = hear_knocks();
      // Only now, since one that came early may have given up since.
      if (!candidates_.empty() && std::ssize(candidates_) >= count_) {
        or_abort([&] { candidates_ = vet(candidates_); });
      }
      if (std::ssize(candidates_) >= count_) return candidates_.empty() ? nullptr : invite();
      if (expired) {
        throw Timeout(concat("grow timed out after ", patience_.timeout().count(), " s with ",
                             candidates_.size(), " of ", count_,
                             " newcomers; nothing has changed"));
      }
      or_abort([&] { patience_.pause(); });
    }
  }

 private:
  /// A failure between collectives would leave the others waiting in the next.
  template <class Step>
  void or_abort(Step&& step) {
    try {
      step();
    } catch (const Mismatch&) {
      throw;
    } catch (...) {
      old_.abort(describe_current_failure("grow"));
      throw;
    }
  }

  Bytes own_knocks() const {
    Bytes knocks;
    try {
      if (lobby_ ? old_.rank() != 0 : old_.machines().own_place() != 0) return knocks;
      for (const std::string& card : lobby_ ? lobby_() : take_knocks_at_job()) {
        if (!per_process<SpentCards>().contains(card)) put_list(knocks, card);
      }
    } catch (const std::exception& error) {
      old_.run_rejected(Collective::grow, error.what(), Mode::blocking);
      throw;
    }
    return knocks;
  }

  /// True if some member's time has run out.
  bool hear_knocks() {
    struct Hearing {
      std::int64_t bytes;
      std::int32_t count;
      std::int32_t expired;
    };
    const Bytes knocks = own_knocks();
    const Hearing mine{std::ssize(knocks), count_, patience_.deadline().passed()};
    std::vector<std::int64_t> sizes;
    bool expired = false;
    for (const Hearing& hearing : gather_from_all(old_, mine)) {
      if (hearing.count != count_) {
        throw Mismatch(concat("grow: the ranks disagree on count: rank ", old_.rank(), " passed ",
                              count_, "; rank ", sizes.size(), " passed ", hearing.count));
      }
      sizes.push_back(hearing.bytes);
      expired |= hearing.expired != 0;
    }
    if (std::ranges::max(sizes) == 0) return expired;
    for (const FullCard& card : gather_cards(old_, knocks, sizes)) {
      const ProcessId process = process_of(card);
      if (members_.contains(process)) continue;
      if (std::ranges::count(candidates_, process, process_of) == 0) candidates_.push_back(card);
    }
    return expired;
  }

  FullCard own_card_for(const std::vector<FullCard>& newcomers) const {
    const Settings settings = read_settings();
    FullCard mine{own_card(settings)};
    const auto remote = [&](const FullCard& other) {
      return other.network && !are_neighbours(mine.card, other.card);
    };
    if (old_.machines().hosts() > 1 || std::ranges::any_of(newcomers, remote)) {
      mine.network = own_network_card(settings);
    }
    return mine;
  }

  /// Those that answer every member. A knock may be stale, and a newcomer out of reach.
  std::vector<FullCard> vet(const std::vector<FullCard>& candidates) {
    const GroupId topic{old_.roster().id.communicator, UINT64_MAX - 1};
    const auto inbox = Inbox::open(topic);
    const Patience patience(kTimeToAnswerMembers);
    const FullCard mine = own_card_for(candidates);
    Bytes introduction;
    put(introduction, ToNewcomer::introduction);
    put(introduction, topic);
    append(introduction, std::as_bytes(std::span<const char>(mine.encode())));

    std::vector<Roster> pairs(candidates.size());
    for (std::size_t index = 0; index < candidates.size(); ++index) {
      try {
        pairs[index] = pair_with(mine, candidates[index], patience);
      } catch (const Error&) {
        patience_.check();  // This rank may be short of descriptors, and the newcomer fit.
        continue;
      }
      Envoy::get().watch(process_of(candidates[index]));
      Envoy::get().send({process_of(candidates[index])}, kToNewcomers, introduction);
    }

    std::set<ProcessId> answered;
    const auto out = [](const Roster& pair) { return pair.size() == 0 || pair.ended(1); };
    const auto fit = [&](const Roster& pair) {
      return !out(pair) && answered.contains(pair.contacts[1]->process) &&
             pair.contacts[1]->has_answered.load();
    };
    sleep_until(patience, [&] {
      for (const auto& [sender, parcel] : inbox->take_all()) answered.insert(sender);
      return std::ranges::all_of(pairs, [&](const Roster& pair) { return out(pair) || fit(pair); });
    });
    std::vector<std::uint8_t> verdicts(pairs.size());
    std::ranges::transform(pairs, verdicts.begin(), fit);
    old_.run_plain({Collective::all_reduce, verdicts, verdicts, Op::min}, Mode::blocking);
    std::vector<FullCard> passed;
    for (std::size_t index = 0; index < candidates.size(); ++index) {
      if (verdicts[index] != 0) passed.push_back(candidates[index]);
    }
    return passed;
  }

  std::shared_ptr<Engine> invite() {
    const Roster& before = old_.roster();
    Bytes mine;
    or_abort([&] { put_list(mine, own_card_for(candidates_).encode()); });
    Invitation invitation{before.id.next(),
                          before.elastic,
                          before.width,
                          before.next_id,
                          before.members,
                          before.origins,
                          gather_cards(old_, mine, gather_from_all(old_, std::ssize(mine)))};
    const auto claim = old_.claim_succession();
    std::vector<ProcessId> newcomers;
    for (const FullCard& card : candidates_) {
      invitation.add_newcomer(card);
      newcomers.push_back(process_of(card));
      per_process<SpentCards>().add(card.encode());
    }
    Bytes parcel;
    put(parcel, ToNewcomer::invitation);
    append(parcel, invitation.encode());
    Envoy::get().send(newcomers, kToNewcomers, parcel);

    auto engine =
        take_up(invitation, before.family, old_.health().timeout(), old_.isa(), "grow", &old_);
    old_.close();
    return engine;
  }

  Engine& old_;
  const int count_;
  const Patience patience_;
  const TakeKnocks& lobby_;
  std::set<ProcessId> members_;
  std::vector<FullCard> candidates_;
};

}  // namespace

std::shared_ptr<Engine> take_up(const Invitation& invitation, std::shared_ptr<Family> family,
                                Seconds timeout, Isa isa, const char* during, Engine* predecessor) {
  const Patience patience(timeout);
  Roster roster = invitation.roster();
  try {
    locate(roster, invitation.cards, patience);
  } catch (...) {
    Envoy::get().close(invitation.id);
    throw;
  }
  roster.family = std::move(family);
  return form(std::move(roster), patience, timeout, isa, during, nullptr, predecessor);
}

std::shared_ptr<Engine> grow(Engine& old, int count, std::optional<Seconds> timeout,
                             const TakeKnocks& lobby) {
  old.require_open();
  const LifecycleScope scope;
  const Roster& roster = old.roster();
  try {
    if (timeout) validate_timeout(*timeout);
    if (count < 0) throw std::invalid_argument(concat("count is ", count, ", which is negative"));
    // A part of a job would give out ids that others have.
    if (roster.next_id == 0) {
      throw std::invalid_argument(
          "only the communicator of a whole job can grow, not a part of it");
    }
    // If only some ranks got through, the others could shrink to the same epoch.
    if (!roster.elastic) throw std::invalid_argument("only an elastic communicator can grow");
  } catch (const std::invalid_argument& error) {
    old.run_rejected(Collective::grow, error.what(), Mode::blocking);
    throw;
  }
  const Phase phase("grow");
  return Admission(old, count, timeout.value_or(old.health().timeout()), lobby).run();
}

}  // namespace closeranks::internal
