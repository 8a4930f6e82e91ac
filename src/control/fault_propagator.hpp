#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "collectives/topology.hpp"
#include "control/fault_message.hpp"
#include "control/group.hpp"
#include "transport/net/network.hpp"
#include "transport/shm/control_block.hpp"

namespace closeranks::internal {

/// Carries a communicator's faults between hosts. Each rank passes a fault on over its open links.
/// A rank that waits for another has a link to it, so the fault arrives before that rank's exit,
/// and the true culprit is blamed.
class FaultPropagator final : public Pollable {
 public:
  FaultPropagator(const Group& group, const Topology& topology, ShmControlBlock& control_block);

  const Network& network() const { return network_; }
  /// Drops what the links hold for this communicator's calls, and whatever else comes for them.
  void discard_data();
  /// As discard_data(), and for the communicator's fault messages too.
  void retire();

  /// Reads the fault messages that have come, and sends those that are due.
  void progress() override;
  bool has_news() const { return !box_->empty() || fault_waits_.load(); }
  /// As progress(), after reading every open link. Returns a remote fault, even one that spares the
  /// current call.
  std::optional<Fault> catch_up();
  /// Waits until the fault messages for live ranks have left this host. All calls share one short
  /// deadline.
  void flush();

  /// Whether a remote rank is known to have failed this collective.
  bool failed_remotely(std::uint64_t call) const { return call >= first_failed_call_.load(); }
  bool has_left(int rank) const { return left_[rank].load(); }

  /// Asks every host which ranks have not entered `call`; call again for the answer. If no rank is
  /// late, the answer is the hosts' leaders that did not reply, or else the ranks in an earlier
  /// call.
  std::optional<std::vector<int>> find_absent(std::uint64_t call, TimePoint now);
  /// The same question for `closeranks status`, kept apart so that no timeout gets a stale answer.
  void begin_survey(std::uint64_t call);
  bool survey_complete();
  /// The ranks that are late, or else the leaders that have not answered, or else those behind.
  std::vector<int> survey_culprits();

 private:
  struct Inquiry {
    std::uint64_t call;
    TimePoint deadline;
    std::set<int> silent;
    std::set<int> late;
    std::set<int> behind;

    std::vector<int> culprits() const;
  };

  void inquire(std::optional<Inquiry>& inquiry, std::uint64_t call, TimePoint now);
  void read(int sender, const FaultMessage& message);
  std::uint64_t first_unfinished_call() const;
  void spread();
  FaultMessage answer_for_this_host(std::uint64_t call) const;

  Network& network_;
  const Group& group_;
  const Topology& topology_;
  ShmControlBlock& control_block_;
  const std::shared_ptr<ControlInbox> box_;
  std::map<std::uint64_t, int> rank_of_process_;
  std::atomic<bool> fault_waits_{false};
  std::atomic<std::uint64_t> first_failed_call_{UINT64_MAX};
  std::vector<std::atomic<bool>> left_;

  std::mutex mutex_;
  Channels channels_;
  std::optional<FaultMessage> remote_fault_;
  std::vector<bool> told_;
  Deadline flush_deadline_;
  std::optional<Inquiry> inquiry_;
  std::optional<Inquiry> survey_;
};

}  // namespace closeranks::internal
