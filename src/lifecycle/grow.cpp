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
#include "lifecycle/comm_tree.hpp"
#include "lifecycle/connect.hpp"
#include "lifecycle/create.hpp"
#include "lifecycle/join_grant.hpp"
#include "lifecycle/status/status_server.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kTimeToAnswerMembers{3};

ProcessId process_of(const FullPeerInfo& full) { return full.info.address.process; }

/// A newcomer's last join requests stay queued until the next grow(). By then the newcomer may have
/// been evicted for silence, and probing it again would stall the job. Each init() sends new bytes.
class AdmittedInfos {
 public:
  void add(const std::string& info) {
    const std::lock_guard lock(mutex_);
    constexpr std::size_t kRemembered = 1024;
    hashes_.push_back(hash_text(info));
    if (hashes_.size() > kRemembered) hashes_.pop_front();
  }
  bool contains(const std::string& info) const {
    const std::lock_guard lock(mutex_);
    return std::ranges::count(hashes_, hash_text(info)) != 0;
  }

 private:
  mutable std::mutex mutex_;
  std::deque<std::uint64_t> hashes_;
};

template <class Item>
std::vector<Item> gather_from_all(CommunicatorImpl& impl, const Item& mine) {
  std::vector<Item> all(impl.size());
  impl.run({Collective::grow, Array(&mine, 1), all}, Mode::blocking);
  return all;
}

/// `mine` was written by put_list(). A peer info that does not decode is another version's.
std::vector<FullPeerInfo> gather_infos(CommunicatorImpl& impl, const Bytes& mine,
                                       const std::vector<std::int64_t>& sizes) {
  Bytes all(std::reduce(sizes.begin(), sizes.end()));
  impl.run({Collective::grow, Array(mine.data(), mine.size()),
            Pieces(Array(all.data(), all.size()), 0, sizes)},
           Mode::blocking);
  std::vector<FullPeerInfo> infos;
  for (Reader reader(all); !reader.empty();) {
    const std::string text(as_text(reader.take_list()));
    try {
      infos.push_back(FullPeerInfo::decode(text));
    } catch (const Error&) {
      continue;
    }
  }
  return infos;
}

/// One call of grow(). All members take the same steps, since they act only on what they gathered.
class GrowOperation {
 public:
  GrowOperation(CommunicatorImpl& old, int count, Seconds timeout, const TakeJoinRequests& source)
      : old_(old), count_(count), waiter_(timeout, watch_descriptors()), source_(source) {
    for (const auto& peer_liveness : old.group().liveness) members_.insert(peer_liveness->process);
  }

  /// Null if nobody came.
  std::shared_ptr<CommunicatorImpl> run() {
    while (true) {
      const bool expired = gather_requests();
      // Probed only now, since a newcomer that came early may have given up.
      if (!candidates_.empty() && std::ssize(candidates_) >= count_) {
        or_abort([&] { candidates_ = probe(candidates_); });
      }
      if (std::ssize(candidates_) >= count_) return candidates_.empty() ? nullptr : send_grants();
      if (expired) {
        throw Timeout(concat("grow timed out after ", waiter_.timeout().count(), " s with ",
                             candidates_.size(), " of ", count_, " newcomers; nothing has changed",
                             trouble_));
      }
      or_abort([&] { waiter_.pause(); });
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

  Bytes own_requests() const {
    Bytes requests;
    old_.prepare_or_reject(Collective::grow, Mode::blocking, [&] {
      if (source_ ? old_.rank() != 0 : old_.machines().local_rank() != 0) return;
      for (const std::string& info : source_ ? source_() : take_join_requests()) {
        if (!per_process<AdmittedInfos>().contains(info)) put_list(requests, info);
      }
    });
    return requests;
  }

  /// True if some member's time has run out.
  bool gather_requests() {
    struct PollRecord {
      std::int64_t bytes;
      std::int32_t count;
      std::int32_t expired;
    };
    const Bytes requests = own_requests();
    const PollRecord mine{std::ssize(requests), count_, waiter_.deadline().passed()};
    std::vector<std::int64_t> sizes;
    bool expired = false;
    for (const PollRecord& record : gather_from_all(old_, mine)) {
      if (record.count != count_) {
        throw Mismatch(concat("grow: the ranks disagree on count: rank ", old_.rank(), " passed ",
                              count_, "; rank ", sizes.size(), " passed ", record.count));
      }
      sizes.push_back(record.bytes);
      expired |= record.expired != 0;
    }
    if (std::ranges::max(sizes) == 0) return expired;
    for (const FullPeerInfo& info : gather_infos(old_, requests, sizes)) {
      const ProcessId process = process_of(info);
      if (members_.contains(process)) continue;
      if (std::ranges::count(candidates_, process, process_of) == 0) candidates_.push_back(info);
    }
    return expired;
  }

  FullPeerInfo own_peer_info_for(const std::vector<FullPeerInfo>& newcomers) const {
    const Settings settings = read_settings();
    FullPeerInfo mine{own_peer_info(settings)};
    const auto remote = [&](const FullPeerInfo& other) {
      return other.network && !are_neighbours(mine.info, other.info);
    };
    if (old_.machines().hosts() > 1 || std::ranges::any_of(newcomers, remote)) {
      mine.network = own_net_address(settings);
    }
    return mine;
  }

  /// The candidates that answer every member. A join request may be stale, or its sender out of
  /// reach.
  std::vector<FullPeerInfo> probe(const std::vector<FullPeerInfo>& candidates) {
    const GroupId topic{old_.group().id.communicator, UINT64_MAX - 1};
    const auto inbox = OobQueue::open(topic);
    const Waiter waiter(kTimeToAnswerMembers);
    const FullPeerInfo mine = own_peer_info_for(candidates);
    Bytes introduction;
    put(introduction, ToNewcomer::introduction);
    put(introduction, topic);
    append(introduction, std::as_bytes(std::span<const char>(mine.encode())));

    std::vector<Group> pairs(candidates.size());
    for (std::size_t index = 0; index < candidates.size(); ++index) {
      try {
        pairs[index] = pair_with(mine, candidates[index], waiter);
      } catch (const Error&) {
        waiter_.check();  // This rank may be short of descriptors, and the newcomer fit.
        continue;
      }
      if (const auto& link = pairs[index].links[1]; link && link->unreachable()) continue;
      ControlThread::get().watch(process_of(candidates[index]));
      ControlThread::get().send({process_of(candidates[index])}, kToNewcomers, introduction);
    }

    std::set<ProcessId> answered;
    // A newcomer cannot dial instead, since it has yet to learn the members' addresses.
    const auto out = [](const Group& pair) {
      return pair.size() == 0 || pair.ended(1) || (pair.links[1] && pair.links[1]->unreachable());
    };
    const auto fit = [&](const Group& pair) {
      return !out(pair) && answered.contains(pair.liveness[1]->process) &&
             pair.liveness[1]->has_answered.load();
    };
    sleep_until(waiter, [&] {
      for (const auto& [sender, payload] : inbox->take_all()) answered.insert(sender);
      return std::ranges::all_of(pairs, [&](const Group& pair) { return out(pair) || fit(pair); });
    });
    for (const Group& pair : pairs) {
      if (pair.size() != 0 && pair.links[1] && pair.links[1]->unreachable())
        trouble_ =
            "; a newcomer asked to join, but could not be dialled: " + pair.links[1]->trouble();
    }
    std::vector<std::uint8_t> reachable(pairs.size());
    std::ranges::transform(pairs, reachable.begin(), fit);
    old_.run_plain({Collective::all_reduce, reachable, reachable, Op::min}, Mode::blocking);
    std::vector<FullPeerInfo> passed;
    for (std::size_t index = 0; index < candidates.size(); ++index) {
      if (reachable[index] != 0) passed.push_back(candidates[index]);
    }
    return passed;
  }

  std::shared_ptr<CommunicatorImpl> send_grants() {
    const Group& before = old_.group();
    Bytes mine;
    or_abort([&] { put_list(mine, own_peer_info_for(candidates_).encode()); });
    JoinGrant grant{before.id.next(),
                    before.elastic,
                    before.width,
                    before.next_id,
                    before.members,
                    before.origins,
                    gather_infos(old_, mine, gather_from_all(old_, std::ssize(mine)))};
    const auto claim = old_.claim_succession();
    std::vector<ProcessId> newcomers;
    for (const FullPeerInfo& info : candidates_) {
      grant.add_newcomer(info);
      newcomers.push_back(process_of(info));
      per_process<AdmittedInfos>().add(info.encode());
    }
    Bytes payload;
    put(payload, ToNewcomer::grant);
    append(payload, grant.encode());
    ControlThread::get().send(newcomers, kToNewcomers, payload);

    auto impl =
        accept_grant(grant, before.tree, old_.error_state().timeout(), old_.isa(), "grow", &old_);
    old_.close();
    return impl;
  }

  CommunicatorImpl& old_;
  const int count_;
  const Waiter waiter_;
  const TakeJoinRequests& source_;
  std::set<ProcessId> members_;
  std::vector<FullPeerInfo> candidates_;
  std::string trouble_;
};

}  // namespace

std::shared_ptr<CommunicatorImpl> accept_grant(const JoinGrant& grant,
                                               std::shared_ptr<CommTree> tree, Seconds timeout,
                                               Isa isa, const char* during,
                                               CommunicatorImpl* predecessor) {
  const Waiter waiter(timeout);
  Group group = grant.group();
  try {
    locate(group, grant.infos, waiter);
  } catch (...) {
    ControlThread::get().close(grant.id);
    // The others have left the old epoch, so a shrink() there would make a second job.
    if (predecessor != nullptr) predecessor->error_state().membership().abstain();
    throw;
  }
  group.tree = std::move(tree);
  return form(std::move(group), waiter, timeout, isa, during, nullptr, predecessor);
}

std::shared_ptr<CommunicatorImpl> grow(CommunicatorImpl& old, int count,
                                       std::optional<Seconds> timeout,
                                       const TakeJoinRequests& source) {
  old.require_open();
  const LifecycleScope scope;
  const Group& group = old.group();
  old.prepare_or_reject(Collective::grow, Mode::blocking, [&] {
    if (timeout) validate_timeout(*timeout);
    if (count < 0) throw std::invalid_argument(concat("count is ", count, ", which is negative"));
    // A part of a job would give out ids that others have.
    if (group.next_id == 0) {
      throw std::invalid_argument(
          "only the communicator of a whole job can grow, not a part of it");
    }
    // If only some ranks got through, the others could shrink to the same epoch.
    if (!group.elastic) throw std::invalid_argument("only an elastic communicator can grow");
  });
  const Phase phase("grow");
  return GrowOperation(old, count, timeout.value_or(old.error_state().timeout()), source).run();
}

}  // namespace closeranks::internal
