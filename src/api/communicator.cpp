#include "closeranks/communicator.hpp"

#include "closeranks/errors.hpp"
#include "collectives/check/validate.hpp"
#include "lifecycle/create.hpp"
#include "lifecycle/elastic_barrier.hpp"
#include "lifecycle/elastic_table.hpp"
#include "lifecycle/grow.hpp"
#include "lifecycle/init.hpp"
#include "lifecycle/shrink.hpp"
#include "runtime/communicator_impl.hpp"

namespace closeranks {

using internal::Collective;
using internal::is_plain;

void Work::wait() const {
  if (request_) impl_->wait(*request_);
}

bool Work::wait(Seconds timeout) const {
  internal::validate_timeout(timeout);
  return !request_ || impl_->wait(*request_, internal::Deadline(timeout));
}

bool Work::done() const { return !request_ || request_->done.load(std::memory_order_acquire); }

int Work::source() const { return request_ && done() ? request_->source : source_; }

Communicator::Communicator(std::shared_ptr<internal::CommunicatorImpl> impl)
    : impl_(std::move(impl)) {}

Communicator::Communicator(Communicator&& other) noexcept = default;

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  Communicator replaced(std::move(other));
  std::swap(impl_, replaced.impl_);
  return *this;
}

Communicator::~Communicator() {
  try {
    if (impl_) impl_->close(std::uncaught_exceptions() > 0);
  } catch (...) {
    // An interrupted close has already broken the communicator, which tells the other ranks.
  }
}

internal::CommunicatorImpl& Communicator::impl() const {
  if (!impl_) throw Error("the communicator has been moved from");
  return *impl_;
}

int Communicator::rank() const { return impl().rank(); }

int Communicator::size() const { return impl().size(); }

const std::vector<int>& Communicator::members() const { return impl().group().members; }

std::uint64_t Communicator::epoch() const { return impl().group().id.epoch; }

bool Communicator::elastic() const { return impl().group().elastic; }

int Communicator::local_rank() const { return impl().machines().local_rank(); }

int Communicator::local_size() const {
  return static_cast<int>(impl().machines().host_ranks().size());
}

int Communicator::node() const { return impl().machines().own_host(); }

int Communicator::nodes() const { return impl().machines().hosts(); }

Stats Communicator::stats() const { return impl().stats(); }

Seconds Communicator::timeout() const { return impl().error_state().timeout(); }

void Communicator::set_timeout(Seconds timeout) {
  internal::validate_timeout(timeout);
  impl().error_state().set_timeout(timeout);
}

std::exception_ptr Communicator::async_error() const {
  impl().require_open();
  const internal::ErrorState& state = impl().error_state();
  return state.broken() ? state.error() : nullptr;
}

Work Communicator::all_reduce(const Array& input, const Array& output, Reduction reduction,
                              Mode mode, Wire wire) {
  if (wire == Wire::none)
    return impl().run_plain({Collective::all_reduce, input, output, reduction}, mode);
  return impl().run({Collective::all_reduce, input, output, reduction, 0, {}, wire}, mode);
}

Work Communicator::reduce(const Array& input, const Array& output, int root, Reduction reduction,
                          Mode mode) {
  return impl().run({Collective::reduce, input, output, reduction, root}, mode);
}

Work Communicator::broadcast(const Array& input, const Array& output, int root, Mode mode,
                             Wire wire) {
  if (wire == Wire::none)
    return impl().run_plain({Collective::broadcast, input, output, {}, root}, mode);
  return impl().run({Collective::broadcast, input, output, {}, root, {}, wire}, mode);
}

Work Communicator::all_gather(const Array& input, const Pieces& output, Mode mode, Wire wire) {
  if (wire == Wire::none && is_plain(output)) {
    return impl().run_plain({Collective::all_gather, input, output.whole()}, mode);
  }
  return impl().run({Collective::all_gather, input, output, {}, 0, {}, wire}, mode);
}

Work Communicator::gather(const Array& input, const Pieces& output, int root, Mode mode) {
  return impl().run({Collective::gather, input, output, {}, root}, mode);
}

Work Communicator::scatter(const Pieces& input, const Array& output, int root, Mode mode) {
  return impl().run({Collective::scatter, input, output, {}, root}, mode);
}

Work Communicator::reduce_scatter(const Pieces& input, const Array& output, Reduction reduction,
                                  Mode mode, Wire wire) {
  if (wire == Wire::none && is_plain(input)) {
    return impl().run_plain({Collective::reduce_scatter, input.whole(), output, reduction}, mode);
  }
  return impl().run({Collective::reduce_scatter, input, output, reduction, 0, {}, wire}, mode);
}

Work Communicator::all_to_all(const Pieces& input, const Pieces& output, Mode mode, Wire wire) {
  if (wire == Wire::none && is_plain(input) && is_plain(output)) {
    return impl().run_plain({Collective::all_to_all, input.whole(), output.whole()}, mode);
  }
  return impl().run({Collective::all_to_all, input, output, {}, 0, {}, wire}, mode);
}

Work Communicator::barrier(std::optional<Seconds> timeout, Mode mode) {
  return impl().run({.collective = Collective::barrier, .timeout = timeout}, mode);
}

bool Communicator::agree(bool flag) { return internal::agree(impl(), flag); }

std::vector<std::int32_t> Communicator::elastic_info(int num_experts, int shared_expert_ranks,
                                                     const std::vector<int>& exclude) const {
  return internal::ElasticTable::of(impl().group(), num_experts, shared_expert_ranks, exclude)
      .encode();
}

Work Communicator::elastic_barrier(std::span<const std::int32_t> elastic_info,
                                   std::optional<Seconds> timeout, Mode mode) {
  return internal::elastic_barrier(impl(), elastic_info, timeout, mode);
}

Work Communicator::send(const Array& input, int destination, std::int64_t tag, Mode mode) {
  return impl().send(input, destination, tag, mode);
}

Work Communicator::recv(const Array& output, int source, std::int64_t tag, Mode mode) {
  return impl().recv(output, source, tag, mode);
}

std::optional<Communicator> Communicator::split(std::optional<std::int64_t> color,
                                                std::int64_t key) {
  auto child = internal::split(impl(), color, key);
  if (!child) return std::nullopt;
  return Communicator(std::move(child));
}

Communicator Communicator::shrink(const std::vector<int>& exclude) {
  return Communicator(internal::shrink(impl(), exclude));
}

std::optional<Communicator> Communicator::grow(int count, std::optional<Seconds> timeout) {
  auto grown = internal::grow(impl(), count, timeout, {});
  if (!grown) return std::nullopt;
  return Communicator(std::move(grown));
}

void Communicator::interrupt() { internal::interrupt(impl()); }

void Communicator::abort() {
  impl().require_open();
  impl().abort("aborted the communicator");
}

void Communicator::close() {
  if (impl_) impl_->close();
}

Communicator init(const Options& options) { return Communicator(internal::join_job(options)); }

Communicator init(int rank, int size, const AllGather& all_gather, const Options& options) {
  return Communicator(internal::join_by_callback(rank, size, all_gather, options));
}

}  // namespace closeranks
