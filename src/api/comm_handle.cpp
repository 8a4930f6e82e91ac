#include "api/comm_handle.hpp"

#include "base/text.hpp"
#include "collectives/temporary_outputs.hpp"
#include "lifecycle/create.hpp"
#include "lifecycle/elastic_barrier.hpp"
#include "lifecycle/elastic_table.hpp"
#include "lifecycle/grow.hpp"
#include "lifecycle/shrink.hpp"
#include "runtime/registry.hpp"

namespace closeranks::internal {

std::vector<CommHandle> CommHandle::all_open() {
  const auto impls = Registry::get().all();
  return {impls.begin(), impls.end()};
}

CommHandle CommHandle::find(std::uint64_t serial_number) {
  const CommHandle found = Registry::get().find(serial_number);
  return found && !found.closed() ? found : CommHandle();
}

Work CommHandle::run_aliased(Call&& call, Mode mode) const {
  if (call.output.list().empty() || !outputs_may_alias(call)) return run(std::move(call), mode);
  return run_batch({std::move(call)}, mode);
}

Work CommHandle::run_batch(std::vector<Call> calls, Mode mode, Results results) const {
  return impl_->run_batch(std::move(calls), mode, results);
}

void CommHandle::run_rejected(Collective collective, const std::string& reason, Mode mode) const {
  impl_->run_rejected(collective, reason, mode);
}

void CommHandle::validate(Call call) const {
  ValidatedCall trial{std::move(call)};
  compute_signature(trial, rank(), size(), impl_->isa());
}

Work CommHandle::send(Array input, int destination, std::int64_t tag, Mode mode) const {
  return impl_->send(std::move(input), destination, tag, mode);
}

Work CommHandle::recv(Array output, int source, std::int64_t tag, Mode mode) const {
  return impl_->recv(std::move(output), source, tag, mode);
}

void CommHandle::wait_for_collectives() const {
  if (inherited()) return;
  try {
    impl_->queues().front()->drive_until_idle();
  } catch (...) {
    abort("was interrupted");
    throw;
  }
}

CommHandle CommHandle::split(std::optional<std::int64_t> color, std::int64_t key) const {
  return internal::split(*impl_, color, key);
}

CommHandle CommHandle::grow(int count, std::optional<Seconds> timeout,
                            const TakeJoinRequests& take) const {
  return internal::grow(*impl_, count, timeout, take);
}

CommHandle CommHandle::shrink(const std::vector<int>& exclude) const {
  return internal::shrink(*impl_, exclude);
}

bool CommHandle::agree(bool flag) const { return internal::agree(*impl_, flag); }

std::vector<std::int32_t> CommHandle::elastic_info(int num_experts, int shared_expert_ranks,
                                                   const std::vector<int>& exclude) const {
  return ElasticTable::of(impl_->group(), num_experts, shared_expert_ranks, exclude).encode();
}

Work CommHandle::elastic_barrier(std::span<const std::int32_t> table,
                                 std::optional<Seconds> timeout, Mode mode) const {
  return internal::elastic_barrier(*impl_, table, timeout, mode);
}

void CommHandle::interrupt() const { internal::interrupt(*impl_); }

std::exception_ptr CommHandle::error() const {
  const ErrorState& state = impl_->error_state();
  return state.broken() ? state.error() : nullptr;
}

bool CommHandle::share_faults(const CommHandle& inner, const std::string& needed_by) const {
  ErrorState& outside = impl_->error_state();
  ErrorState& inside = inner.impl_->error_state();
  outside.refresh();
  inside.refresh();
  if (!needed_by.empty() && !outside.broken() && !inside.broken()) {
    const std::vector<int> gone = inside.all_gone();
    if (!gone.empty()) inside.report_gone(gone, needed_by.c_str());
  }
  if (outside.broken() && !inside.broken()) inside.report(outside.fault());
  if (inside.broken() && !outside.broken()) outside.report(inside.fault());
  return inside.broken();
}

void CommHandle::report_executor_timeout(const std::string& during) const {
  ErrorState& state = impl_->error_state();
  const std::string message =
      concat(during, " timed out after ", timeout().count(), " s on ", state.name({rank()}),
             ", although all ranks had made the call");
  state.report({Fault::Kind::timeout, {}, message});
}

}  // namespace closeranks::internal
