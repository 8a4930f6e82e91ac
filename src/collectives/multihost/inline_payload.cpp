#include "collectives/multihost/inline_payload.hpp"

#include "collectives/multihost/partials.hpp"
#include "collectives/select.hpp"

namespace closeranks::internal {
namespace {

// In a slot, an inline payload follows its length. Unless the call reduces, so does each piece.
using Length = std::uint64_t;

void read_inputs(const CollectiveContext& context, std::byte* to) {
  for (const Region& input : context.inputs()) {
    input.read(0, input.bytes(), to);
    to += input.bytes();
  }
}

bool load_reduction(CollectiveContext& context, std::byte* slot) {
  const Length length = total_bytes(context.inputs());
  const Partials& partials = Partials::of(context);
  const std::size_t of_all_hosts = length / partials.item_size() * partials.total_width();
  if (!fits_inline(context.call(), length, of_all_hosts)) return false;
  std::memcpy(slot, &length, sizeof length);
  if (!partials.same_as_input()) read_inputs(context, slot + sizeof length);
  return true;
}

void unload_reduction(CollectiveContext& context, const std::vector<ByteSpan>& by_host) {
  if (context.outputs().empty()) return;
  Partials& partials = Partials::of(context);
  const std::size_t total = total_bytes(context.inputs()) / partials.item_size();
  std::vector<const std::byte*> starts(by_host.size());
  for (int host = 0; host < std::ssize(by_host); ++host) {
    starts[host] = Reader(by_host[host]).take(total * partials.width(host)).data();
  }
  std::size_t before = 0;
  for (int rank = 0; context.inputs().size() > 1 && rank < context.rank(); ++rank) {
    before += context.inputs()[rank].bytes();
  }
  partials.finish_from(starts, before / partials.item_size(), total, context.outputs()[0]);
}

void unload_pieces(CollectiveContext& context, const std::vector<ByteSpan>& by_host) {
  const bool per_rank = context.call().traits().input == Form::pieces;
  for (int host = 0; host < std::ssize(by_host); ++host) {
    Reader payloads(by_host[host]);
    for (const int source : context.topology().ranks_on(host)) {
      Reader pieces(payloads.take_list());
      const Region output = context.buffers().piece_from(source);
      if (output.bytes() == 0) continue;
      for (int rank = 0; per_rank && rank < context.rank(); ++rank) pieces.take_list();
      const ByteSpan piece = Reader(pieces.take_list()).take(output.bytes());
      if (source != context.rank() || !output.same_as(context.buffers().piece_for(source))) {
        output.write(0, piece.size(), piece.data());
      }
    }
  }
}

}  // namespace

bool load_inline_payload(CollectiveContext& context) {
  std::byte* next = context.slots().outbox(context.slots().capacity());
  if (context.call().traits().reduces) return load_reduction(context, next);
  const Length length = total_bytes(context.inputs()) + context.inputs().size() * sizeof(Length);
  if (!fits_inline(context.call(), length, length * context.size())) return false;
  const auto put_length = [&](Length value) {
    std::memcpy(next, &value, sizeof value);
    next += sizeof value;
  };
  put_length(length);
  for (const Region& input : context.inputs()) {
    put_length(input.bytes());
    input.read(0, input.bytes(), next);
    next += input.bytes();
  }
  return true;
}

void append_inline_payloads(CollectiveContext& context, Bytes& blob) {
  const Slots& slots = context.slots();
  if (context.call().traits().reduces) {
    Partials& partials = Partials::of(context);
    const std::size_t count = total_bytes(context.inputs()) / partials.item_size();
    const std::size_t width = partials.width(context.topology().own_host());
    std::byte* room = extend(blob, count * width);
    return partials.same_as_input() ? read_inputs(context, room)
                                    : partials.make(sizeof(Length), {room, 0, count, count, false});
  }
  for (int local = 0; local < slots.size(); ++local) {
    put_list(blob, Reader({slots.inbox(local, slots.capacity()), slots.capacity()}).take_list());
  }
}

void unload_inline_payloads(CollectiveContext& context, const std::vector<ByteSpan>& by_host) {
  (context.call().traits().reduces ? unload_reduction : unload_pieces)(context, by_host);
}

}  // namespace closeranks::internal
