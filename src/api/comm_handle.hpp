#pragma once

#include "rendezvous/join/join_requests.hpp"
#include "runtime/communicator_impl.hpp"

namespace closeranks::internal {

/// All that a language binding may do with a communicator. Copies share the communicator, and
/// dropping one never blocks. A method without a comment is as Communicator's or
/// CommunicatorImpl's.
class CommHandle {
 public:
  CommHandle() = default;
  CommHandle(std::shared_ptr<CommunicatorImpl> impl) : impl_(std::move(impl)) {}

  /// This process's open communicators.
  static std::vector<CommHandle> all_open();
  /// Empty unless the communicator with this serial number is open.
  static CommHandle find(std::uint64_t serial_number);

  explicit operator bool() const { return impl_ != nullptr; }
  bool operator==(const CommHandle&) const = default;
  /// Only to hand back to the core, as the parent of a join or for a mesh or an ExpertLayer.
  const std::shared_ptr<CommunicatorImpl>& impl() const { return impl_; }

  int rank() const { return impl_->rank(); }
  int size() const { return impl_->size(); }
  const std::vector<int>& members() const { return impl_->group().members; }
  std::uint64_t epoch() const { return impl_->group().id.epoch; }
  bool elastic() const { return impl_->group().elastic; }
  int local_rank() const { return impl_->machines().local_rank(); }
  int local_size() const { return static_cast<int>(impl_->machines().host_ranks().size()); }
  int node() const { return impl_->machines().own_host(); }
  int nodes() const { return impl_->machines().hosts(); }
  /// For each rank, a number that it has in common with those whose memory it shares.
  const std::vector<int>& hosts() const { return impl_->group().hosts; }
  GroupId id() const { return impl_->group().id; }
  /// Never used again in this process.
  std::uint64_t serial_number() const { return impl_->registry_key(); }
  Stats stats() const { return impl_->stats(); }
  Algorithm last_algorithm() const { return impl_->last_algorithm(); }
  bool closed() const { return impl_->closed(); }
  bool inherited() const { return impl_->inherited(); }
  void require_open() const { impl_->require_open(); }

  Work run(Call&& call, Mode mode) const { return impl_->run(std::move(call), mode); }
  Work run_plain(const PlainCall& call, Mode mode) const { return impl_->run_plain(call, mode); }
  /// As run(), but the arrays of an output list may share memory. The later one wins.
  Work run_aliased(Call&& call, Mode mode) const;
  Work run_batch(std::vector<Call> calls, Mode mode, Results results = Results::separate) const;
  void run_rejected(Collective collective, const std::string& reason, Mode mode) const;
  /// Throws what run() would for bad arguments, and sends nothing.
  void validate(Call call) const;
  Work send(Array input, int destination, std::int64_t tag, Mode mode) const;
  Work recv(Array output, int source, std::int64_t tag, Mode mode) const;
  void wait_for_collectives() const;

  /// These two give an empty handle where Communicator's give std::nullopt.
  CommHandle split(std::optional<std::int64_t> color, std::int64_t key) const;
  CommHandle grow(int count, std::optional<Seconds> timeout, const TakeJoinRequests& take) const;
  CommHandle shrink(const std::vector<int>& exclude) const;
  bool agree(bool flag) const;
  std::vector<std::int32_t> elastic_info(int num_experts, int shared_expert_ranks,
                                         const std::vector<int>& exclude) const;
  Work elastic_barrier(std::span<const std::int32_t> table, std::optional<Seconds> timeout,
                       Mode mode) const;
  void interrupt() const;
  void abort(const std::string& what) const { impl_->abort(what); }
  void close(bool failing = false) const { impl_->close(failing); }

  Seconds timeout() const { return impl_->error_state().timeout(); }
  void set_timeout(Seconds timeout) const { impl_->error_state().set_timeout(timeout); }
  /// What calls throw now that the communicator is broken; null if it is not.
  std::exception_ptr error() const;
  bool process_has_ended(int rank) const { return impl_->group().ended(rank); }

  /// For an outside executor, such as NCCL, whose calls are confirmed on `inner`. Passes a fault of
  /// either communicator to the other, and says whether they are broken. `needed_by` names the call
  /// that fails if a member of `inner` has gone; it may be empty.
  bool share_faults(const CommHandle& inner, const std::string& needed_by) const;
  /// An outside executor has not finished the call `during` within the timeout.
  void report_executor_timeout(const std::string& during) const;

 private:
  std::shared_ptr<CommunicatorImpl> impl_;
};

/// For a pending Work, as CommunicatorImpl's static functions.
inline constexpr auto set_listener = CommunicatorImpl::listen;
inline constexpr auto mark_awaited = CommunicatorImpl::mark_awaited;
inline constexpr auto still_waiting = CommunicatorImpl::still_waiting;

}  // namespace closeranks::internal
