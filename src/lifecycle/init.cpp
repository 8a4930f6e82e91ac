#include "lifecycle/init.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <set>

#include "base/descriptor_limit.hpp"
#include "base/hash.hpp"
#include "base/text.hpp"
#include "collectives/check/validate.hpp"
#include "lifecycle/connect.hpp"
#include "lifecycle/create.hpp"
#include "lifecycle/grow.hpp"
#include "lifecycle/status/status_server.hpp"
#include "platform/identity.hpp"
#include "platform/launcher_link.hpp"
#include "rendezvous/store/job_store.hpp"
#include "rendezvous/store/store_all_gather.hpp"
#include "runtime/comm_tree.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kLongestFailure = 500;

template <class Kind>
std::vector<Kind> decode_cards(const Roster& roster, const std::vector<std::string>& texts) {
  std::vector<Kind> cards;
  for (const std::string& text : texts) {
    try {
      cards.push_back(Kind::decode(text));
    } catch (const Error& error) {
      throw_unfit(roster, static_cast<int>(cards.size()), error.what());
    }
  }
  return cards;
}

template <class Kind>
std::vector<Kind> swap_cards(Store& store, int round, const Roster& roster, const Kind& mine,
                             const Patience& patience) {
  if (roster.size() == 1) return {mine};
  return decode_cards<Kind>(
      roster, call_the_roll(store, round, roster.rank, roster.members, mine.encode(), patience));
}

void compare_expectations(const Roster& roster, const std::vector<Card>& cards) {
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (cards[rank].size != roster.members.size()) {
      throw_unfit(roster, rank,
                  concat("expects ", cards[rank].size, " ranks, not ", roster.size()));
    }
    if ((cards[rank].elastic != 0) != roster.elastic) {
      throw_unfit(
          roster, rank,
          roster.elastic ? "is not elastic, but this rank is" : "is elastic, but this rank is not");
    }
  }
}

std::shared_ptr<Engine> form_first_epoch(Roster roster, const Patience& patience, Isa isa,
                                         Engine* parent) {
  roster.start_afresh();
  if (parent == nullptr && roster.members == roster.origins) roster.next_id = roster.size();
  roster.family =
      parent != nullptr ? parent->roster().family : Family::found(roster.id.communicator);
  auto engine = form(std::move(roster), patience, patience.timeout(), isa, "init", parent);
  meet_first(*engine, patience, "init");
  if (parent == nullptr) tell_launcher_of_admission(engine->roster().members[engine->rank()]);
  return engine;
}

/// Throws what another rank has left in the store as its reason to give up, if any has.
void throw_if_peer_failed(Store& store, int rank, const std::vector<int>& members) {
  const std::optional<std::string> failure = store.get(kFailureKey);
  if (!failure) return;
  const int culprit = std::atoi(failure->c_str());
  if (culprit == rank || culprit < 0 || culprit >= std::ssize(members)) return;
  throw Error("rank " + *failure, {members[culprit]});
}

/// For the exception that is being handled. Only the store reaches ranks that are not connected
/// yet, so a failure of this rank's own goes there, and one from there outranks its symptoms here.
void share_failure(Store& store, int rank, const std::vector<int>& members) {
  try {
    throw;
  } catch (const RankFailure&) {
    return throw_if_peer_failed(store, rank, members);
  } catch (const Error& error) {
    if (!error.members().empty()) return;
  } catch (...) {
    // An interrupt, or a lack of memory.
  }
  const std::string failure = concat(rank, " ", describe_current_failure("init"));
  try {
    store.set(kFailureKey, failure.substr(0, kLongestFailure));
  } catch (const Error&) {
    // The first failure is the one to report.
  }
}

/// What has been said under a name is never unsaid, so a name serves only once.
class UsedNames {
 public:
  bool claim(std::uint64_t name) {
    const std::lock_guard lock(mutex_);
    return names_.insert(name).second;
  }

 private:
  std::mutex mutex_;
  std::set<std::uint64_t> names_;
};

std::shared_ptr<Engine> meet_in_job_store(const Identity& identity, const Options& options) {
  std::vector<int> members(identity.size);
  std::iota(members.begin(), members.end(), 0);
  JobStore store = [&] {
    const Phase phase = Phase::of_init(identity.rank, members);
    return JobStore(identity, options.timeout);
  }();
  return join_through(store, identity.rank, members, options, nullptr);
}

}  // namespace

std::shared_ptr<Engine> join_job(const Options& options) {
  static std::atomic<int> meetings{0};
  const LifecycleScope scope;
  if (read_settings().join) {
    const bool networked = job_address_for_newcomer().place.kind != MeetingPlace::Kind::this_host;
    return join_as_newcomer(knock_at_job(), networked, options.timeout);
  }
  Identity identity = identity_from_environment();
  validate_timeout(options.timeout);
  // Each meeting of a job has a store of its own: under a new name, or on the same port in turn.
  const bool holds_port = identity.place.kind == MeetingPlace::Kind::tcp;
  if (!holds_port) identity.job += concat("/", meetings.load());
  auto engine = meet_in_job_store(identity, options);
  // No rank goes on until rank 0 has closed the port, which torch or the next init may want.
  if (holds_port) engine->run({Collective::init}, Mode::blocking);
  if (identity.size > 1) ++meetings;
  return engine;
}

std::shared_ptr<Engine> join_through(Store& store, int rank, const std::vector<int>& members,
                                     const Options& options, Engine* parent) {
  validate_timeout(options.timeout);
  validate_rank(rank, static_cast<int>(members.size()), "rank");
  const LifecycleScope scope;
  require_reserve();
  const Settings settings = read_settings();
  const Isa isa = choose_isa(settings.isa);
  Card mine = own_card(settings);
  const Phase phase = Phase::of_init(rank, members);
  const bool alone = members.size() == 1;
  TimePoint next_look;
  const Patience patience(options.timeout, [&, throw_if_short = watch_descriptors()] {
    throw_if_short();
    if (alone || Clock::now() < next_look) return;
    throw_if_peer_failed(store, rank, members);
    next_look = Clock::now() + kInterruptInterval;
  });
  // This opens a JobStore, so a failure to reach the store is not reported to the store.
  patience.check();

  try {
    Roster roster{{}, rank, members, options.elastic.value_or(settings.elastic)};
    mine.size = roster.members.size();
    mine.elastic = roster.elastic ? 1 : 0;
    const std::vector<Card> cards = swap_cards(store, 0, roster, mine, patience);
    compare_expectations(roster, cards);
    roster.id = {cards[0].communicator, 0};
    const auto network_cards = [&] {
      return swap_cards(store, 1, roster, own_network_card(settings), patience);
    };
    locate(roster, cards, network_cards, patience);
    return form_first_epoch(std::move(roster), patience, isa, parent);
  } catch (...) {
    if (!alone) share_failure(store, rank, members);
    throw;
  }
}

std::string own_card_text() {
  per_process<Services>();  // For good, since others may use the card at any time.
  const Settings settings = read_settings();
  Card card = own_card(settings);
  card.communicator = 0;  // So that the text is the same each time.
  return FullCard{card, own_network_card(settings)}.encode();
}

std::shared_ptr<Engine> join_by_cards(const std::vector<std::string>& cards,
                                      std::vector<int> members, std::uint64_t name,
                                      const Options& options, Engine* parent) {
  validate_timeout(options.timeout);
  const LifecycleScope scope;
  if (cards.size() != members.size()) {
    throw std::invalid_argument(
        concat("got ", cards.size(), " cards for ", members.size(), " ranks"));
  }
  const Settings settings = read_settings();
  Roster roster{{}, -1, std::move(members), options.elastic.value_or(settings.elastic)};
  const std::vector<FullCard> decoded = decode_cards<FullCard>(roster, cards);
  roster.id.communicator = mix(name, roster.elastic ? 1 : 0);
  std::set<ProcessId> processes;
  for (int rank = 0; rank < roster.size(); ++rank) {
    const ProcessId process = decoded[rank].card.address.process;
    if (!processes.insert(process).second) throw_unfit(roster, rank, "is listed twice");
    if (process == Endpoint::get().address().process) roster.rank = rank;
    roster.id.communicator = mix(roster.id.communicator, process);
  }
  if (roster.rank < 0) throw std::invalid_argument("this process is not among the ranks to join");
  if (!per_process<UsedNames>().claim(roster.id.communicator)) {
    throw std::invalid_argument("these ranks have met under this uuid before; use a fresh one");
  }
  const Phase phase = Phase::of_init(roster.rank, roster.members);
  const Patience patience(options.timeout, watch_descriptors());
  locate(roster, decoded, patience);
  return form_first_epoch(std::move(roster), patience, choose_isa(settings.isa), parent);
}

}  // namespace closeranks::internal
