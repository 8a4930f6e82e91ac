#include "lifecycle/init.hpp"

#include <algorithm>
#include <atomic>
#include <map>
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
#include "lifecycle/encryption.hpp"
#include "lifecycle/grow.hpp"
#include "lifecycle/status/status_server.hpp"
#include "platform/identity.hpp"
#include "platform/launcher_link.hpp"
#include "platform/launchers.hpp"
#include "rendezvous/callback_exchange.hpp"
#include "rendezvous/store/job_store.hpp"
#include "rendezvous/store_exchange.hpp"

namespace closeranks::internal {
namespace {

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

void compare_expectations(const Group& group, const std::vector<PeerInfo>& infos) {
  std::map<ProcessId, int> ranks;
  for (int rank = 0; rank < group.size(); ++rank) {
    if (const int first = ranks.emplace(infos[rank].address.process, rank).first->second;
        first != rank) {
      throw_unfit(group, rank, concat("is in the process of rank ", first, ", but needs its own"));
    }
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

/// In init a lost quorum only means that the peers have gone, as they do after any failure there.
template <class Barrier>
void without_eviction(CommunicatorImpl& impl, Barrier&& barrier) try {
  barrier();
} catch (const Evicted&) {
  const RecoveryState recovery = impl.error_state().membership().recovery();
  if (recovery.decision || recovery.successor) throw;
  std::rethrow_exception(error_for(impl.error_state().fault(), "the communicator is broken"));
}

std::shared_ptr<CommunicatorImpl> form_first_epoch(Group group, const Waiter& waiter, Isa isa,
                                                   CommunicatorImpl* parent) {
  group.start_afresh();
  if (parent == nullptr && group.members == group.origins) group.next_id = group.size();
  group.tree = parent != nullptr ? parent->group().tree : CommTree::found(group.id.communicator);
  auto impl = form(std::move(group), waiter, waiter.timeout(), isa, "init", parent);
  without_eviction(*impl, [&] { await_all_ranks(*impl, waiter, "init"); });
  // The first barrier opens links, so a rank that is short of descriptors may fail in it after
  // others have passed. The second needs no new link, and keeps those from going on alone.
  if (!impl->group().elastic &&
      std::ranges::any_of(impl->group().links, [](const auto& link) { return link != nullptr; }))
    impl->run({Collective::init}, Mode::blocking);
  if (parent == nullptr) tell_launcher_of_admission(impl->group().members[impl->rank()]);
  return impl;
}

// A rank that has returned from init may call interrupt() while this one is in the last barrier.
// Failing there would leave this rank with no communicator to shrink.
std::shared_ptr<CommunicatorImpl> allow_interruptions(std::shared_ptr<CommunicatorImpl> impl) {
  CommTree::subscribe(impl->group().tree);
  return impl;
}

void report_failure(AddressExchange& exchange, const std::string& cause) {
  try {
    exchange.report_failure(cause);
  } catch (const Error&) {
    // The first failure is the one to raise.
  }
}

/// For the exception that is being handled. Only the exchange reaches ranks that are not connected
/// yet, so this rank's own failure goes there, and a peer's failure from there replaces its
/// symptom.
void share_failure(AddressExchange& exchange) {
  try {
    throw;
  } catch (const RankFailure&) {
    return exchange.throw_if_peer_failed();
  } catch (const Error& error) {
    if (!error.members().empty()) return;
  } catch (const std::invalid_argument& error) {
    return report_failure(exchange, concat("failed in init: ", error.what()));
  } catch (...) {
    // An interrupt, or a lack of memory.
  }
  report_failure(exchange, describe_current_failure("init"));
}

/// Every init of a job comes here, whether a store or a host program's callback is the exchange.
std::shared_ptr<CommunicatorImpl> init_over(AddressExchange& exchange, int rank,
                                            const std::vector<int>& members, const Options& options,
                                            CommunicatorImpl* parent) {
  const LifecycleScope scope;
  require_reserve();
  const Settings settings = read_settings();
  const Isa isa = choose_isa(settings.isa);
  const Phase phase = Phase::of_init(rank, members);
  // Before the store is opened: rank 0 may have refused the same settings, and closed the store.
  try {
    check_encryption(settings);
  } catch (...) {
    share_failure(exchange);
    throw;
  }
  const auto watch = [&, throw_if_short = watch_descriptors()] {
    throw_if_short();
    exchange.watch_peers();
  };
  Waiter waiter(options.timeout, watch);
  // This opens a JobStore, so a failure to reach the store is not reported to the store.
  waiter.check();

  // A round is progress, so the timeout starts again: a callback may have taken longer than that.
  const auto all_gather = [&](const Group& group, int round, const std::string& text) {
    std::vector<std::string> texts =
        exchange.all_gather(encrypt_entry(settings, round, rank, text), waiter);
    waiter = Waiter(options.timeout, watch);
    return decrypt_entries(settings, round, group, std::move(texts));
  };
  try {
    Group group{{}, rank, members, options.elastic.value_or(settings.elastic)};
    PeerInfo mine = own_peer_info(settings);
    mine.size = group.members.size();
    mine.elastic = group.elastic ? 1 : 0;
    const auto infos = decode_infos<PeerInfo>(group, all_gather(group, 0, mine.encode()));
    compare_expectations(group, infos);
    group.id = {infos[0].communicator, 0};
    const auto local = [&](const PeerInfo& other) { return are_neighbours(mine, other); };
    if (group.size() == 1 || std::ranges::all_of(infos, local)) {
      exchange.skip_round();
      waiter = Waiter(options.timeout, watch);
    }
    const auto net_addresses = [&] {
      return decode_infos<NetAddress>(group,
                                      all_gather(group, 1, own_net_address(settings).encode()));
    };
    locate(group, infos, net_addresses, waiter);
    return form_first_epoch(std::move(group), waiter, isa, parent);
  } catch (...) {
    share_failure(exchange);
    throw;
  }
}

std::vector<int> first_ids(int count) {
  std::vector<int> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

/// The control thread remembers the ids of closed communicators, so a name serves only once.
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
  const std::vector<int> members = first_ids(identity.size);
  JobStore store = [&] {
    const Phase phase = Phase::of_init(identity.rank, members);
    return JobStore(identity, options.timeout);
  }();
  try {
    StoreExchange exchange(store, identity.rank, members);
    return init_over(exchange, identity.rank, members, options, nullptr);
  } catch (const Timeout& error) {
    if (identity.rank != 0) throw;
    throw Timeout(error.what() + advice_on_absent_ranks(identity.place), error.members());
  }
}

}  // namespace

std::shared_ptr<CommunicatorImpl> join_job(const Options& options) {
  static std::atomic<int> inits{0};
  const LifecycleScope scope;
  if (read_settings().join) {
    const bool networked =
        job_address_for_newcomer().place.kind != RendezvousAddress::Kind::this_host;
    return join_as_newcomer(join_request_sender(), networked, options.timeout);
  }
  Identity identity = identity_from_environment();
  validate_timeout(options.timeout);
  // Each init of a job has a store of its own: under a new name, or on the same port in turn.
  const bool holds_port = identity.place.kind == RendezvousAddress::Kind::tcp;
  if (!holds_port) identity.job += concat("/", inits.load());
  auto impl = init_through_job_store(identity, options);
  // No rank goes on until rank 0 has closed the port, which torch or the next init may want.
  if (holds_port) without_eviction(*impl, [&] { impl->run({Collective::init}, Mode::blocking); });
  if (identity.size > 1) ++inits;
  return allow_interruptions(std::move(impl));
}

std::shared_ptr<CommunicatorImpl> join_through(Store& store, int rank,
                                               const std::vector<int>& members,
                                               const Options& options, CommunicatorImpl* parent) {
  validate_timeout(options.timeout);
  validate_rank(rank, static_cast<int>(members.size()), "rank");
  StoreExchange exchange(store, rank, members);
  return allow_interruptions(init_over(exchange, rank, members, options, parent));
}

std::shared_ptr<CommunicatorImpl> join_by_callback(int rank, int size, const AllGather& all_gather,
                                                   const Options& options) {
  validate_timeout(options.timeout);
  if (size < 1 || size > kMostRanksInJob) {
    throw std::invalid_argument(concat("size is ", size, "; it must be 1 to ", kMostRanksInJob));
  }
  validate_rank(rank, size, "rank");
  if (!all_gather) throw std::invalid_argument("all_gather is empty");
  CallbackExchange exchange(all_gather, rank, size);
  // The peers wait in their callbacks, so they must hear of a failure before the first round, and
  // of one that blames a peer. An interrupt is not reported, because reporting may block.
  const auto report = [&](const std::exception& error) {
    report_failure(exchange, concat("failed in init: ", error.what()));
  };
  try {
    return allow_interruptions(init_over(exchange, rank, first_ids(size), options, nullptr));
  } catch (const std::runtime_error& error) {
    report(error);
    throw;
  } catch (const std::invalid_argument& error) {
    report(error);
    throw;
  } catch (const std::bad_alloc& error) {
    report(error);
    throw;
  }
}

std::string own_peer_info_text() {
  const Services services;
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
    throw std::invalid_argument("these ranks have used this uuid before; use a fresh one");
  }
  const Phase phase = Phase::of_init(group.rank, group.members);
  const Waiter waiter(options.timeout, watch_descriptors());
  locate(group, decoded, waiter);
  return allow_interruptions(
      form_first_epoch(std::move(group), waiter, choose_isa(settings.isa), parent));
}

}  // namespace closeranks::internal
