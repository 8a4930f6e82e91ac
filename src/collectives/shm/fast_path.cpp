#include "collectives/shm/fast_path.hpp"

#include <bit>

#include "base/dtype.hpp"
#include "base/spinning.hpp"
#include "collectives/algorithms.hpp"

namespace closeranks::internal {
namespace {

const std::byte* first_byte(const Array& array) {
  return static_cast<const std::byte*>(array.data());
}

std::size_t byte_count(const Array& array) { return array.count() * array.item_size(); }

bool small_and_dense(const Array& array) {
  return array.count() - 1 < tuning::kLargestFastPath && array.present() &&
         array.item_size() <= tuning::kLargestFastPath && array.contiguous() &&
         array.data() != nullptr &&
         std::ranges::all_of(array.axes(), [](const Array::Axis& axis) { return axis.extent > 0; });
}

/// Whether the arrays lie apart, or the input starts `lead` bytes after the output.
bool apart_or_at(const Array& input, const Array& output, std::ptrdiff_t lead) {
  const auto from = reinterpret_cast<std::uintptr_t>(input.data());
  const auto to = reinterpret_cast<std::uintptr_t>(output.data());
  return from == to + lead || from >= to + byte_count(output) || to >= from + byte_count(input);
}

/// The shape of one of `parts` equal slices along the first dim.
class Slice {
 public:
  Slice(const Array& array, int parts) {
    const bool linear = array.flat() || array.axes().empty();
    // The array is small, and a narrow division is the faster.
    const auto extent = static_cast<unsigned>(linear ? array.count() : array.axes()[0].extent);
    if (extent % parts == 0) first_ = extent / parts;
    if (!linear) rest_ = array.axes().subspan(1);
  }

  bool operator==(const Slice& other) const {
    return first_ != 0 && first_ == other.first_ &&
           std::ranges::equal(rest_, other.rest_, {}, &Array::Axis::extent, &Array::Axis::extent);
  }

  std::uint64_t digest() const {
    std::uint64_t state = mix(0, first_);
    for (const Array::Axis& axis : rest_) state = mix(state, axis.extent);
    return state;
  }

 private:
  std::int64_t first_ = 0;
  std::span<const Array::Axis> rest_;
};

}  // namespace

FastPath::FastPath(Slots& slots, const ShmControlBlock& control_block, AdaptiveCopy& adaptive_copy,
                   Isa isa, bool one_host)
    : slots_(slots),
      control_block_(control_block),
      adaptive_copy_(adaptive_copy),
      isa_(isa),
      one_host_(one_host),
      one_step_limit_(tuning::one_step_limit(slots.size())),
      sources_(slots.size()) {}

bool FastPath::applies(const PlainCall& call) {
  // Where ranks take turns on a core, only the last to come finds its peers there.
  if (!one_host_ || !(Spinning::pays() || slots_.is_last())) return false;
  signature_ = {};
  piece_ = lane_ = payload_ = 0;
  if (call.collective == Collective::barrier) {
    signature_.digest = mix(digest_of(call.collective, call.output, Op::sum, 0), 0);
    return true;
  }
  const bool listens = call.collective == Collective::broadcast && call.root != slots_.rank();
  const Array& input = listens ? call.output : call.input;
  if (!small_and_dense(input) || !small_and_dense(call.output) || !call.output.writable() ||
      ItemType::of(input) != ItemType::of(call.output)) {
    return false;
  }
  signature_.digest = digest_of(call.collective, input, call.reduction.op, call.root);
  switch (call.collective) {
    case Collective::all_reduce:
      return byte_count(input) <= one_step_limit_ && plan_whole(call, input) && find_kernel(call);
    case Collective::broadcast:
      signature_.aux = listens ? 0 : byte_count(input);
      return call.root >= 0 && call.root < slots_.size() && plan_whole(call, input) &&
             tuning::broadcast_piece(piece_, slots_.size()) == piece_;
    case Collective::reduce_scatter:
      return plan_pieces(call) && find_kernel(call);
    case Collective::all_gather:
    case Collective::all_to_all:
      return plan_pieces(call);
    default:
      return false;
  }
}

bool FastPath::plan_whole(const PlainCall& call, const Array& input) {
  piece_ = payload_ = byte_count(input);
  signature_.digest = mix(signature_.digest, input.count());
  return piece_ <= tuning::kLargestFastPath && input.count() == call.output.count() &&
         apart_or_at(input, call.output, 0);
}

bool FastPath::plan_pieces(const PlainCall& call) {
  const int size = slots_.size();
  const int me = slots_.rank();
  const bool deals = call.collective != Collective::all_gather;
  const bool collects = call.collective != Collective::reduce_scatter;
  const Slice slice(call.input, deals ? size : 1);
  if (slice != Slice(call.output, collects ? size : 1)) return false;
  const std::size_t whole = byte_count(deals ? call.input : call.output);
  if (whole > tuning::kLargestFastPath) return false;
  signature_.aux = piece_ = static_cast<unsigned>(whole) / size;
  lane_ = deals ? lane_width(slots_, piece_, other_ranks(slots_)) : 0;
  payload_ = deals ? lane_ * other_ranks(slots_) : piece_;

  const std::uint64_t shape = slice.digest();
  signature_.digest = mix(signature_.digest, 0);  // The dim.
  for (int rank = 0; rank < size; ++rank) {
    if (deals && collects) {
      signature_.checksum += transfer_term(me, rank, shape) - transfer_term(rank, me, shape);
    } else {
      signature_.digest = mix(signature_.digest, shape);
    }
  }
  const auto own = static_cast<std::ptrdiff_t>(me * piece_);
  return (!deals || piece_ <= lane_) &&
         apart_or_at(call.input, call.output, (collects ? own : 0) - (deals ? own : 0));
}

bool FastPath::find_kernel(const PlainCall& call) {
  if (call.input.dtype() != dtype_ || call.reduction.op != op_) {
    dtype_ = call.input.dtype();
    op_ = call.reduction.op;
    kernel_ = op_ == Op::premul_sum ? nullptr : find_reduce_kernel(isa_, dtype_, op_);
  }
  signature_.aux = std::bit_cast<std::uint64_t>(call.reduction.factor);
  return kernel_ != nullptr;
}

bool FastPath::attempt(const PlainCall& call) {
  stage(call);
  slots_.publish({signature_.digest, signature_.checksum, signature_.aux});
  // A peer may be late by as long as it takes to copy the payload.
  const std::size_t most_polls = tuning::kPollsBeforeYielding + payload_ / kCacheLine;
  for (std::size_t polls = 0; polls < most_polls && !slots_.all_arrived(); ++polls) cpu_relax();
  // After a fault, a rank that gave up before the last one came may have failed this call.
  if (!slots_.all_arrived() || !all_agree() || control_block_.has_fault()) {
    slots_.rewind();
    return false;
  }
  if (piece_ != 0) deliver(call);
  return true;
}

void FastPath::stage(const PlainCall& call) {
  std::byte* outbox = slots_.outbox(payload_);
  const std::byte* input = first_byte(call.input);
  const int me = slots_.rank();
  if (call.collective == Collective::broadcast) {
    if (call.root == me) adaptive_copy_.copy(outbox, input, piece_);
  } else if (lane_ != 0) {
    for (int rank = 0; rank < slots_.size(); ++rank) {
      if (rank != me) copy_bytes(outbox + lane_of(me, rank) * lane_, input + rank * piece_, piece_);
    }
  } else if (piece_ != 0) {
    copy_bytes(outbox, input, piece_);
  }
}

bool FastPath::all_agree() {
  std::uint64_t differences = 0;
  std::uint64_t checksum = signature_.checksum;
  for (int rank = 0; rank < slots_.size(); ++rank) {
    if (rank == slots_.rank()) continue;
    const auto [their_digest, their_checksum, their_aux] = slots_.stamp(rank);
    // In an all_to_all, a peer's pieces for the others may be larger, and so its lanes.
    const bool same_lanes = their_aux == signature_.aux || their_aux == 0 || signature_.aux == 0;
    differences |= (their_digest ^ signature_.digest) | (same_lanes ? 0 : 1);
    checksum += their_checksum;
  }
  return differences == 0 && checksum == 0;
}

void FastPath::deliver(const PlainCall& call) {
  const int me = slots_.rank();
  auto* output = const_cast<std::byte*>(first_byte(call.output));
  const auto source = [&](int rank) {
    return rank == me ? first_byte(call.input) + (lane_ == 0 ? 0 : me * piece_)
                      : slots_.inbox(rank, payload_) + lane_of(rank, me) * lane_;
  };
  const auto take = [&](int rank, std::byte* to) {
    if (to != source(rank)) copy_bytes(to, source(rank), piece_);
  };
  if (call.collective == Collective::broadcast) return take(call.root, output);
  if (!traits_of(call.collective).reduces) {
    for (int rank = 0; rank < slots_.size(); ++rank) take(rank, output + rank * piece_);
    return;
  }
  for (int rank = 0; rank < slots_.size(); ++rank) sources_[rank] = source(rank);
  kernel_({sources_.data(), slots_.size(), call.output.count(), output, nullptr, nullptr});
}

}  // namespace closeranks::internal
