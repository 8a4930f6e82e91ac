#include "collectives/hosts/partials.hpp"

#include <bit>

namespace closeranks::internal {

Partials::Partials(Exchange& exchange)
    : exchange_(exchange),
      topology_(exchange.topology()),
      reducer_(exchange.isa(), first_array(exchange.call().input).dtype(),
               exchange.call().reduction.op),
      item_size_(first_array(exchange.call().input).item_size()),
      premultiplied_(exchange.call().reduction.op == Op::premul_sum),
      widths_(topology_.hosts()) {
  for (const Topology::Block& block : topology_.blocks()) {
    widths_[block.host] += width(block);
    total_width_ += width(block);
  }
}

bool Partials::same_as_input() const {
  return topology_.neighbours().size() == 1 && !premultiplied_;
}

void Partials::make(std::size_t position, std::size_t count, std::byte* partials, std::size_t first,
                    std::size_t total) {
  if (count == 0) return;
  const Slots& slots = exchange_.slots();
  for (const Topology::Block& block : topology_.own_blocks()) {
    parts_.clear();
    for (int rank = block.first; rank < block.first + block.count; ++rank) {
      const int place = topology_.place_of(rank);
      parts_.push_back({rank, 1, true, slots.inbox(place, slots.capacity()) + position,
                        std::bit_cast<double>(slots.stamp(place)[2])});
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

void Partials::finish(const std::vector<const std::byte*>& by_host, std::size_t first,
                      std::size_t total, const Region& output) {
  if (output.bytes() == 0) return;
  std::vector<const std::byte*> next = by_host;
  parts_.clear();
  for (const Topology::Block& block : topology_.blocks()) {
    parts_.push_back(
        {block.first, block.count, raw(block), next[block.host] + first * width(block)});
    next[block.host] += total * width(block);
  }
  Bytes packed(output.contiguous() ? 0 : output.bytes());
  reducer_.finish(parts_, output.bytes() / item_size_,
                  packed.empty() ? output.at(0) : packed.data());
  output.write(0, packed.size(), packed.data());
}

}  // namespace closeranks::internal
