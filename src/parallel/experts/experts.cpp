#include "closeranks/experts.hpp"

#include <array>

#include "parallel/experts/expert_layer.hpp"

namespace closeranks {
namespace {

Array matrix_at(void* data, DType dtype, std::size_t rows, std::size_t columns) {
  const auto item = static_cast<std::int64_t>(internal::item_size(dtype));
  const auto width = static_cast<std::int64_t>(columns);
  const std::array<Array::Axis, 2> axes{
      {{static_cast<std::int64_t>(rows), width * item}, {width, item}}};
  return {data, dtype, axes};
}

}  // namespace

Batch::Batch(std::shared_ptr<internal::BatchState> state) : state_(std::move(state)) {}

void Batch::wait() const {
  state_->work.wait();
  state_->finished();
}

bool Batch::done() const { return state_->work.done(); }

Array Batch::rows() const {
  const internal::Delivery& delivery = state_->finished();
  return matrix_at(delivery.rows.get(), delivery.dtype, delivery.routing->rows(), delivery.hidden);
}

std::span<const float> Batch::scales() const { return state_->finished().scales; }

std::span<const int> Batch::local_experts() const {
  return state_->finished().routing->local_experts();
}

std::span<const std::int64_t> Batch::counts() const { return state_->finished().routing->counts(); }

std::span<const std::int64_t> Batch::load() const { return state_->finished().routing->load(); }

std::vector<std::int64_t> Batch::dropped() const {
  return state_->finished().choices->tokens_with_drops();
}

Experts::Experts(Communicator& comm, int num_experts, const ExpertOptions& options)
    : layer_(std::make_shared<internal::ExpertLayer>(comm.impl().shared_from_this(), num_experts,
                                                     options)) {}

Batch Experts::dispatch(const Array& tokens, const Array& expert_ids,
                        const DispatchOptions& options, Mode mode) {
  return Batch(
      std::make_shared<internal::BatchState>(layer_->dispatch(tokens, expert_ids, options, mode)));
}

Work Experts::combine(const Array& outputs, const Batch& batch, const Array& weights,
                      const Array& result, Mode mode, Wire wire) {
  return layer_->combine({outputs, weights, result}, *batch.state_, wire, mode);
}

std::vector<std::vector<int>> Experts::placement() const {
  return layer_->site().placement->holders();
}

std::vector<int> Experts::local_experts() const {
  const auto [impl, placement] = layer_->site();
  const std::span<const int> own = placement->experts_on(impl->rank());
  return {own.begin(), own.end()};
}

void Experts::move_to(Communicator& comm) { layer_->move_to(comm.impl().shared_from_this()); }

std::vector<int> Experts::rebalance() { return layer_->rebalance(); }

std::vector<int> Experts::elastic_numbering(std::span<const std::int32_t> elastic_info) const {
  return layer_->elastic_numbering(elastic_info);
}

}  // namespace closeranks
