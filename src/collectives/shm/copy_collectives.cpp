#include <algorithm>

#include "collectives/shm/algorithms.hpp"
#include "collectives/shm/lanes.hpp"

namespace closeranks::internal::shm {
namespace {

const Region& own_of(const CollectiveContext& context, const std::vector<Region>& regions) {
  return regions[regions.size() == 1 ? 0 : context.rank()];
}

/// Writes up to `limit` bytes of each part of the output. Those from another rank lie at
/// locate(source, bytes).
template <class Locate>
void fill_outputs(CollectiveContext& context, std::size_t offset, std::size_t limit,
                  const Locate& locate) {
  const std::vector<Region>& outputs = context.outputs();
  const CopyEngine& copy_engine = context.copy_engine();
  int delivered = context.rank();
  // The rank's own piece comes first, since another write may be to the input's memory.
  if (!context.inputs().empty() && !outputs.empty()) {
    const Region& input = own_of(context, context.inputs());
    const Region& own = own_of(context, outputs);
    const std::size_t bytes = input.clip(offset, limit);
    const int next = (context.rank() + 1) % context.size();
    if (outputs.size() > 1 && copy_engine.copy_and_deliver(input, own, outputs[next], offset, bytes,
                                                           locate(next, bytes))) {
      delivered = next;
    } else {
      copy_engine.copy(input, own, offset, bytes,
                       context.slots().outbox(context.slots().capacity()));
    }
  }
  const bool from_root = context.call().traits().output == Form::array;
  for (int index = 0; index < std::ssize(outputs); ++index) {
    const int source = from_root ? context.call().root : index;
    if (source == context.rank() || source == delivered) continue;
    const std::size_t bytes = outputs[index].clip(offset, limit);
    copy_engine.deliver(outputs[index], offset, bytes, locate(source, bytes));
  }
}

}  // namespace

Task all_gather(CollectiveContext& context) {
  Slots& slots = context.slots();
  const Call& call = context.call();
  const std::size_t chunk = slots.capacity();
  const bool has_readers = call.collective != Collective::gather || context.rank() != call.root;

  std::size_t offset = 0;
  do {
    if (has_readers && !context.inputs().empty()) {
      const Region& input = context.inputs()[0];
      const std::size_t bytes = input.clip(offset, chunk);
      if (call.collective == Collective::broadcast && input.contiguous() && bytes != 0) {
        context.copy_engine().adaptive_copy().copy(slots.outbox(bytes), input.at(offset), bytes);
      } else {
        context.copy_engine().stage(input, offset, bytes, slots.outbox(bytes));
      }
    }
    co_await context.step();
    fill_outputs(context, offset, chunk,
                 [&](int source, std::size_t bytes) { return slots.inbox(source, bytes); });
    offset += chunk;
  } while (offset < context.largest_aux());
}

// A sender narrows its lanes only if all its pieces fit one step, so offsets agree on all ranks.
Task all_to_all(CollectiveContext& context) {
  const Slots& slots = context.slots();
  const std::size_t widest = Lanes(slots).width();

  std::size_t offset = 0;
  do {
    Lanes(slots, context.aux(context.rank())).stage(context, context.inputs(), offset, widest);
    co_await context.step();
    fill_outputs(context, offset, widest, [&](int source, std::size_t /*bytes*/) {
      return Lanes(slots, context.aux(source)).from(source);
    });
    offset += widest;
  } while (offset < context.largest_aux());
}

}  // namespace closeranks::internal::shm
