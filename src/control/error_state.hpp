#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "control/fault_propagator.hpp"
#include "control/group.hpp"
#include "control/membership_handle.hpp"
#include "transport/shm/segment.hpp"

namespace closeranks::internal {

/// The error that `fault` causes; `consequence` ends its message.
std::exception_ptr error_for(const Fault& fault, const std::string& consequence);

/// Whether a communicator is broken, and why. The first fault that any rank reports stands for
/// all, so every rank names the same culprits even when the failure makes others exit.
class ErrorState {
 public:
  ErrorState(const Group& group, const Topology& topology, Segment& segment,
             std::chrono::duration<double> timeout);

  MembershipHandle& membership() { return membership_; }
  /// Null on one host.
  FaultPropagator* propagator() { return propagator_ ? &*propagator_ : nullptr; }
  /// Takes in what remote ranks have said.
  void refresh() {
    if (propagator_ && propagator_->has_news()) propagator_->progress();
  }

  bool broken() const { return segment_.control_block.has_fault(); }
  /// Only for a broken communicator: the fault, and the error that calls raise.
  Fault fault() const { return segment_.control_block.fault(); }
  std::exception_ptr error() const;
  /// What shrink() raises once this rank is evicted, as does a call whose commit decision it cannot
  /// learn.
  std::exception_ptr eviction() const;

  /// Whether the rank has died, fallen silent or closed the communicator.
  bool gone(int rank) const;
  std::vector<int> all_gone() const;

  /// Asks the ranks' processes for a sign of life, and says which have given none since a time.
  void ping(const std::vector<int>& ranks) const;
  std::vector<int> quiet_since(TimePoint since, std::vector<int> ranks) const;

  /// Only the first fault stands.
  void report(const Fault& fault);
  void report_gone(const std::vector<int>& ranks, const char* during);
  void report_timeout(const std::vector<int>& absent, const char* during,
                      std::chrono::duration<double> waited);
  /// Whether this process has lacked the descriptors for new links for a while.
  bool out_of_descriptors() const {
    return propagator_ && propagator_->network().out_of_descriptors();
  }
  /// Reports that lack, if one of the `awaited` ranks has no link yet.
  void report_unlinked(const std::vector<int>& awaited, const char* during);
  /// This rank cannot go on; `what` completes "rank N ...".
  void report_own(const std::string& what);

  std::chrono::duration<double> timeout() const { return timeout_.load(); }
  void set_timeout(std::chrono::duration<double> timeout) { timeout_ = timeout; }

  /// Names the ranks, and their ids too where those differ.
  std::string name(const std::vector<int>& ranks) const;
  std::vector<int> ids_of(std::vector<int> ranks) const;

 private:
  bool has_left(int rank) const;
  std::string link_trouble(const std::vector<int>& ranks) const;

  Segment& segment_;
  const Group& group_;
  const Topology& topology_;
  std::atomic<std::chrono::duration<double>> timeout_;
  std::optional<FaultPropagator> propagator_;
  MembershipHandle membership_;
};

}  // namespace closeranks::internal
