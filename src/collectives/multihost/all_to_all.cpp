#include "collectives/multihost/algorithms.hpp"
#include "collectives/shm/lanes.hpp"

namespace closeranks::internal {

// No two ranks want the same bytes, so remote pieces go straight from rank to rank.
Task all_to_allv(CollectiveContext& context, std::span<const Region> outgoing,
                 std::span<const Region> incoming, std::size_t largest, OverlappedWork overlapped) {
  const Topology& topology = context.topology();
  for (int shift = 1; shift < topology.size(); ++shift) {
    const int other = (topology.rank() + shift) % topology.size();
    if (topology.is_local(other)) continue;
    if (incoming[other].bytes() != 0) context.net().expect(other, incoming[other]);
    if (outgoing[other].bytes() != 0) context.net().send(other, outgoing[other]);
  }
  if (overlapped) overlapped();

  const Slots& slots = context.slots();
  const Lanes lanes(slots);
  for (std::size_t offset = 0; slots.size() > 1 && offset < largest; offset += lanes.width()) {
    lanes.stage(context, outgoing, offset, lanes.width());
    co_await context.step();
    for (int local = 0; local < slots.size(); ++local) {
      if (local == slots.rank()) continue;
      const Region& piece = incoming[topology.host_ranks()[local]];
      piece.write(offset, piece.clip(offset, lanes.width()), lanes.from(local));
    }
  }
}

}  // namespace closeranks::internal
