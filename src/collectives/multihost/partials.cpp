#include "collectives/multihost/partials.hpp"

#include <bit>

namespace closeranks::internal {

Partials& Partials::of(CollectiveContext& context) {
  auto& kept = context.kept<std::shared_ptr<Partials>>();
  const Call& call = context.call();
  if (!kept || kept->dtype_ != first_array(call.input).dtype() || kept->op_ != call.reduction.op) {
    kept = std::make_shared<Partials>(context);
  }
  return *kept;
}

Partials::Partials(CollectiveContext& context)
    : context_(context),
      topology_(context.topology()),
      dtype_(first_array(context.call().input).dtype()),
      op_(context.call().reduction.op),
      reducer_(context.isa(), dtype_, op_),
      item_size_(first_array(context.call().input).item_size()),
      premultiplied_(op_ == Op::premul_sum),
      widths_(topology_.hosts()) {
  for (const Topology::Block& block : topology_.blocks()) {
    offsets_.push_back(widths_[block.host]);
    widths_[block.host] += width(block);
    total_width_ += width(block);
  }
}

bool Partials::same_as_input() const {
  return topology_.host_ranks().size() == 1 && !premultiplied_;
}

void Partials::make(std::size_t position, const Run& run) {
  auto [partials, first, count, total, kept] = run;
  if (count == 0) return;
  const Slots& slots = context_.slots();
  for (const Topology::Block& block : topology_.own_blocks()) {
    parts_.clear();
    for (int rank = block.first; rank < block.first + block.count; ++rank) {
      const int local = topology_.local_rank_of(rank);
      parts_.push_back({rank, 1, true, slots.inbox(local, slots.capacity()) + position,
                        std::bit_cast<double>(slots.stamp(local)[2])});
    }
    std::byte* target = partials + first * width(block);
    if (raw(block)) {
      copy_bytes(target, parts_[0].data, count * item_size_);
    } else {
      reducer_.accumulate(parts_, count, target);
    }
    partials += total * width(block);
  }
}

void Partials::finish_from(std::span<const std::byte* const> by_host, std::size_t first,
                           std::size_t total, const Region& output) {
  if (output.bytes() == 0) return;
  parts_.clear();
  for (const Topology::Block& block : topology_.blocks()) {
    const std::byte* start = by_host[block.host] + total * offsets_[parts_.size()];
    parts_.push_back({block.first, block.count, raw(block), start + first * width(block)});
  }
  Bytes dense(output.contiguous() ? 0 : output.bytes());
  reducer_.finish(parts_, output.bytes() / item_size_, dense.empty() ? output.at(0) : dense.data());
  output.write(0, dense.size(), dense.data());
}

}  // namespace closeranks::internal
