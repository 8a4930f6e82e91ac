#include "collectives/multihost/inline_payload.hpp"

#include "base/tuning.hpp"
#include "collectives/multihost/multihost.hpp"
#include "collectives/multihost/partials.hpp"

namespace closeranks::internal {
namespace {

// In a slot, a rider follows its length. Unless it is to be reduced, so does each of its pieces.
using Length = std::uint64_t;

std::size_t input_bytes(const Exchange& exchange) {
  std::size_t bytes = 0;
  for (const Region& input : exchange.inputs()) bytes += input.bytes();
  return bytes;
}

bool fits(const Exchange& exchange, std::size_t bytes) {
  return bytes <= tuning::kLongestRider && (exchange.call().traits().root_side == RootSide::input ||
                                            bytes * exchange.size() <= tuning::kAllRidersTogether);
}

void read_inputs(const Exchange& exchange, std::byte* to) {
  for (const Region& input : exchange.inputs()) {
    input.read(0, input.bytes(), to);
    to += input.bytes();
  }
}

bool load_reduction(Exchange& exchange, std::byte* slot) {
  const Length length = input_bytes(exchange);
  const Partials& partials = Partials::of(exchange);
  if (length > tuning::kLongestRider ||
      length / partials.item_size() * partials.total_width() > tuning::kAllRidersTogether) {
    return false;
  }
  std::memcpy(slot, &length, sizeof length);
  if (!partials.same_as_input()) read_inputs(exchange, slot + sizeof length);
  return true;
}

void unload_reduction(Exchange& exchange, const std::vector<ByteSpan>& by_host) {
  if (exchange.outputs().empty()) return;
  Partials& partials = Partials::of(exchange);
  const std::size_t total = input_bytes(exchange) / partials.item_size();
  const std::span starts(exchange.sources(), by_host.size());
  for (int host = 0; host < std::ssize(by_host); ++host) {
    starts[host] = Reader(by_host[host]).take(total * partials.width(host)).data();
  }
  std::size_t before = 0;
  for (int rank = 0; exchange.inputs().size() > 1 && rank < exchange.rank(); ++rank) {
    before += exchange.inputs()[rank].bytes();
  }
  partials.finish_from(starts, before / partials.item_size(), total, exchange.outputs()[0]);
}

void unload_pieces(Exchange& exchange, const std::vector<ByteSpan>& by_host) {
  const bool dealt = exchange.call().traits().input == Form::pieces;
  for (int host = 0; host < std::ssize(by_host); ++host) {
    Reader riders(by_host[host]);
    for (const int source : exchange.topology().ranks_on(host)) {
      Reader pieces(riders.take_list());
      const Region output = piece_from(exchange, source);
      if (output.bytes() == 0) continue;
      for (int rank = 0; dealt && rank < exchange.rank(); ++rank) pieces.take_list();
      const ByteSpan piece = Reader(pieces.take_list()).take(output.bytes());
      if (source != exchange.rank() || !output.same_as(piece_for(exchange, source))) {
        output.write(0, piece.size(), piece.data());
      }
    }
  }
}

}  // namespace

bool load_rider(Exchange& exchange) {
  std::byte* next = exchange.slots().outbox(exchange.slots().capacity());
  if (exchange.call().traits().reduces) return load_reduction(exchange, next);
  const Length length = input_bytes(exchange) + exchange.inputs().size() * sizeof(Length);
  if (!fits(exchange, length)) return false;
  const auto put_length = [&](Length value) {
    std::memcpy(next, &value, sizeof value);
    next += sizeof value;
  };
  put_length(length);
  for (const Region& input : exchange.inputs()) {
    put_length(input.bytes());
    input.read(0, input.bytes(), next);
    next += input.bytes();
  }
  return true;
}

void pack_riders(Exchange& exchange, Bytes& blob) {
  const Slots& slots = exchange.slots();
  if (exchange.call().traits().reduces) {
    Partials& partials = Partials::of(exchange);
    const std::size_t count = input_bytes(exchange) / partials.item_size();
    const std::size_t width = partials.width(exchange.topology().own_host());
    std::byte* room = extend(blob, count * width);
    return partials.same_as_input() ? read_inputs(exchange, room)
                                    : partials.make(sizeof(Length), {room, 0, count, count, false});
  }
  for (int place = 0; place < slots.size(); ++place) {
    put_list(blob, Reader({slots.inbox(place, slots.capacity()), slots.capacity()}).take_list());
  }
}

void unload_riders(Exchange& exchange, const std::vector<ByteSpan>& by_host) {
  (exchange.call().traits().reduces ? unload_reduction : unload_pieces)(exchange, by_host);
}

}  // namespace closeranks::internal
