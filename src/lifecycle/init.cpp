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
#include "lifecycle/comm_tree.hpp"
#include "lifecycle/connect.hpp"
#include "lifecycle/create.hpp"
#include "lifecycle/grow.hpp"
#include "lifecycle/status/status_server.hpp"
#include "platform/identity.hpp"
#include "platform/launcher_link.hpp"
#include "rendezvous/store/job_store.hpp"
#include "rendezvous/store/store_all_gather.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kLongestFailure = 500;

template <class Kind>
std::vector<Kind> decode_infos(const Group& group, const std::vector<std::string>& texts) {
  std::vector<Kind> infos;
  for (const std::string& text : texts) {
    try {
      infos.push_back(Kind::decode(text));
    } catch (const Error& error) {
      throw_unfit(group, static_cast<int>(infos.size()), error.what());
    }
  }
  return infos;
}

template <class Kind>
std::vector<Kind> exchange_infos(Store& store, int round, const Group& group, const Kind& mine,
                                 const Waiter& waiter) {
  if (group.size() == 1) return {mine};
  return decode_infos<Kind>(
      group, store_all_gather(store, round, group.rank, group.members, mine.encode(), waiter));
}

void compare_expectations(const Group& group, const std::vector<PeerInfo>& infos) {
  for (int rank = 0; rank < group.size(); ++rank) {
    if (infos[rank].size != group.members.size()) {
      throw_unfit(group, rank, concat("expects ", infos[rank].size, " ranks, not ", group.size()));
    }
    if ((infos[rank].elastic != 0) != group.elastic) {
      throw_unfit(
          group, rank,
          group.elastic ? "is not elastic, but this rank is" : "is elastic, but this rank is not");
    }
  }
}

std::shared_ptr<CommunicatorImpl> form_first_epoch(Group group, const Waiter& waiter, Isa isa,
                                                   CommunicatorImpl* parent) {
  group.start_afresh();
  if (parent == nullptr && group.members == group.origins) group.next_id = group.size();
  group.tree = parent != nullptr ? parent->group().tree : CommTree::found(group.id.communicator);
  auto impl = form(std::move(group), waiter, waiter.timeout(), isa, "init", parent);
  await_all_ranks(*impl, waiter, "init");
  if (parent == nullptr) tell_launcher_of_admission(impl->group().members[impl->rank()]);
  return impl;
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

std::shared_ptr<CommunicatorImpl> init_through_job_store(const Identity& identity,
                                                         const Options& options) {
  std::vector<int> members(identity.size);
  std::iota(members.begin(), members.end(), 0);
  JobStore store = [&] {
    const Phase phase = Phase::of_init(identity.rank, members);
    return JobStore(identity, options.timeout);
  }();
  return join_through(store, identity.rank, members, options, nullptr);
}

}  // namespace

std::shared_ptr<CommunicatorImpl> join_job(const Options& options) {
  static std::atomic<int> meetings{0};
  const LifecycleScope scope;
  if (read_settings().join) {
    const bool networked =
        job_address_for_newcomer().place.kind != RendezvousAddress::Kind::this_host;
    return join_as_newcomer(join_request_sender(), networked, options.timeout);
  }
  Identity identity = identity_from_environment();
  validate_timeout(options.timeout);
  // Each meeting of a job has a store of its own: under a new name, or on the same port in turn.
  const bool holds_port = identity.place.kind == RendezvousAddress::Kind::tcp;
  if (!holds_port) identity.job += concat("/", meetings.load());
  auto impl = init_through_job_store(identity, options);
  // No rank goes on until rank 0 has closed the port, which torch or the next init may want.
  if (holds_port) impl->run({Collective::init}, Mode::blocking);
  if (identity.size > 1) ++meetings;
  return impl;
}

std::shared_ptr<CommunicatorImpl> join_through(Store& store, int rank,
                                               const std::vector<int>& members,
                                               const Options& options, CommunicatorImpl* parent) {
  validate_timeout(options.timeout);
  validate_rank(rank, static_cast<int>(members.size()), "rank");
  const LifecycleScope scope;
  require_reserve();
  const Settings settings = read_settings();
  const Isa isa = choose_isa(settings.isa);
  PeerInfo mine = own_peer_info(settings);
  const Phase phase = Phase::of_init(rank, members);
  const bool alone = members.size() == 1;
  TimePoint next_look;
  const Waiter waiter(options.timeout, [&, throw_if_short = watch_descriptors()] {
    throw_if_short();
    if (alone || Clock::now() < next_look) return;
    throw_if_peer_failed(store, rank, members);
    next_look = Clock::now() + kInterruptInterval;
  });
  // This opens a JobStore, so a failure to reach the store is not reported to the store.
  waiter.check();

  try {
    Group group{{}, rank, members, options.elastic.value_or(settings.elastic)};
    mine.size = group.members.size();
    mine.elastic = group.elastic ? 1 : 0;
    const std::vector<PeerInfo> infos = exchange_infos(store, 0, group, mine, waiter);
    compare_expectations(group, infos);
    group.id = {infos[0].communicator, 0};
    const auto net_addresses = [&] {
      return exchange_infos(store, 1, group, own_net_address(settings), waiter);
    };
    locate(group, infos, net_addresses, waiter);
    return form_first_epoch(std::move(group), waiter, isa, parent);
  } catch (...) {
    if (!alone) share_failure(store, rank, members);
    throw;
  }
}

std::string own_peer_info_text() {
  per_process<Services>();  // For good, since others may use the peer info at any time.
  const Settings settings = read_settings();
  PeerInfo info = own_peer_info(settings);
  info.communicator = 0;  // So that the text is the same each time.
  return FullPeerInfo{info, own_net_address(settings)}.encode();
}

std::shared_ptr<CommunicatorImpl> join_by_peer_infos(const std::vector<std::string>& infos,
                                                     std::vector<int> members, std::uint64_t name,
                                                     const Options& options,
                                                     CommunicatorImpl* parent) {
  validate_timeout(options.timeout);
  const LifecycleScope scope;
  if (infos.size() != members.size()) {
    throw std::invalid_argument(
        concat("got ", infos.size(), " handles for ", members.size(), " ranks"));
  }
  const Settings settings = read_settings();
  Group group{{}, -1, std::move(members), options.elastic.value_or(settings.elastic)};
  const std::vector<FullPeerInfo> decoded = decode_infos<FullPeerInfo>(group, infos);
  group.id.communicator = mix(name, group.elastic ? 1 : 0);
  std::set<ProcessId> processes;
  for (int rank = 0; rank < group.size(); ++rank) {
    const ProcessId process = decoded[rank].info.address.process;
    if (!processes.insert(process).second) throw_unfit(group, rank, "is listed twice");
    if (process == Endpoint::get().address().process) group.rank = rank;
    group.id.communicator = mix(group.id.communicator, process);
  }
  if (group.rank < 0) throw std::invalid_argument("this process is not among the ranks to join");
  if (!per_process<UsedNames>().claim(group.id.communicator)) {
    throw std::invalid_argument("these ranks have met under this uuid before; use a fresh one");
  }
  const Phase phase = Phase::of_init(group.rank, group.members);
  const Waiter waiter(options.timeout, watch_descriptors());
  locate(group, decoded, waiter);
  return form_first_epoch(std::move(group), waiter, choose_isa(settings.isa), parent);
}

}  // namespace closeranks::internal
