#include "collectives/shm/fast_path.hpp"

#include <bit>

#include "base/dtype.hpp"
#include "collectives/select.hpp"
#include "collectives/shm/lanes.hpp"

namespace closeranks::internal {
namespace {

const std::byte* first_byte(const Array& array) {
  return static_cast<const std::byte*>(array.data());
}

std::size_t byte_count(const Array& array) { return array.count() * array.item_size(); }

// Both factors are bounded first, so that byte_count() cannot overflow.
bool small_and_dense(const Array& array, std::size_t limit) {
  return array.count() - 1 < limit && array.present() && array.item_size() <= limit &&
         byte_count(array) <= limit && array.contiguous() && array.data() != nullptr &&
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

FastPath::FastPath(CollectiveContext& context, const ShmControlBlock& control_block, bool enabled)
    : context_(context),
      slots_(context.slots()),
      control_block_(control_block),
      enabled_(enabled && !context.spans_hosts()),
      sources_(context.slots().size()) {
  for (std::size_t index = 0; index < limits_.size(); ++index) {
    limits_[index] = fast_path_limit(static_cast<Collective>(index), slots_.size());
  }
}

bool FastPath::applies(const PlainCall& call) {
  if (!enabled_) return false;
  signature_ = {};
  piece_ = lane_ = payload_ = 0;
  if (call.collective == Collective::barrier) {
    signature_.digest = mix(digest_of(call.collective, call.output, Op::sum, 0), 0);
    return true;
  }
  const bool receives = call.collective == Collective::broadcast && call.root != slots_.rank();
  const std::size_t limit = limits_[static_cast<std::size_t>(call.collective)];
  const Array& input = receives ? call.output : call.input;
  if (!small_and_dense(input, limit) || !small_and_dense(call.output, limit) ||
      !call.output.writable() || ItemType::of(input) != ItemType::of(call.output)) {
    return false;
  }
  signature_.digest = digest_of(call.collective, input, call.reduction.op, call.root);
  switch (call.collective) {
    case Collective::all_reduce:
      return plan_whole(call, input) && find_kernel(call);
    case Collective::broadcast:
      signature_.aux = receives ? 0 : byte_count(input);
      return call.root >= 0 && call.root < slots_.size() && plan_whole(call, input);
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
  return input.count() == call.output.count() && apart_or_at(input, call.output, 0);
}

bool FastPath::plan_pieces(const PlainCall& call) {
  const int size = slots_.size();
  const int me = slots_.rank();
  const bool cuts = call.collective != Collective::all_gather;
  const bool joins = call.collective != Collective::reduce_scatter;
  const Slice slice(call.input, cuts ? size : 1);
  if (slice != Slice(call.output, joins ? size : 1)) return false;
  const std::size_t whole = byte_count(cuts ? call.input : call.output);

  signature_.aux = piece_ = static_cast<unsigned>(whole) / size;
  payload_ = piece_;
  if (cuts) {
    const Lanes lanes(slots_, piece_);
    lane_ = lanes.width();
    payload_ = lanes.payload();
  }

  const auto shapes = [size, shape = slice.digest()](const auto& visit) {
    for (int rank = 0; rank < size; ++rank) visit(rank, shape);
  };
  sign_pieces(signature_, traits_of(call.collective), 0, me, 0, shapes, shapes);
  const auto own = static_cast<std::ptrdiff_t>(me * piece_);
  return (!cuts || piece_ <= lane_) &&
         apart_or_at(call.input, call.output, (joins ? own : 0) - (cuts ? own : 0));
}

bool FastPath::find_kernel(const PlainCall& call) {
  if (call.input.dtype() != dtype_ || call.reduction.op != op_) {
    dtype_ = call.input.dtype();
    op_ = call.reduction.op;
    kernel_ = op_ == Op::premul_sum ? nullptr : find_reduce_kernel(context_.isa(), dtype_, op_);
  }
  signature_.aux = std::bit_cast<std::uint64_t>(call.reduction.factor);
  return kernel_ != nullptr;
}

bool FastPath::attempt(const PlainCall& call, SpinWait& spin) {
  stage(call);
  slots_.publish({signature_.digest, signature_.checksum, signature_.aux});
  const auto arrived = [this] { return slots_.all_arrived(); };
  while (!arrived() && !control_block_.has_fault() &&
         spin.pause(slots_.absent_rank_needs_cpu(), arrived)) {
  }
  // In an all_to_all, a peer's pieces for the others may be larger, and so its lanes.
  bool same_lanes = true;
  const auto compare_lanes = [&](int /*rank*/, std::uint64_t aux) {
    same_lanes &= aux == signature_.aux || aux == 0 || signature_.aux == 0;
  };
  // After a fault, a rank that gave up before the last one came may have failed this call.
  if (!slots_.all_arrived() || !all_agree(slots_, signature_, compare_lanes) || !same_lanes ||
      control_block_.has_fault()) {
    slots_.rewind();
    return false;
  }
  if (piece_ != 0) deliver(call);
  context_.set_algorithm(Algorithm::fast_path);
  return true;
}

void FastPath::stage(const PlainCall& call) {
  std::byte* outbox = slots_.outbox(payload_);
  const std::byte* input = first_byte(call.input);
  const int me = slots_.rank();
  if (call.collective == Collective::broadcast) {
    if (call.root == me) context_.copy_engine().adaptive_copy().copy(outbox, input, piece_);
  } else if (lane_ != 0) {
    for (int rank = 0; rank < slots_.size(); ++rank) {
      if (rank != me)
        copy_bytes(outbox + Lanes::index(me, rank) * lane_, input + rank * piece_, piece_);
    }
  } else if (piece_ != 0) {
    copy_bytes(outbox, input, piece_);
  }
}

void FastPath::deliver(const PlainCall& call) {
  const int me = slots_.rank();
  auto* output = const_cast<std::byte*>(first_byte(call.output));
  const auto source = [&](int rank) {
    return rank == me ? first_byte(call.input) + (lane_ == 0 ? 0 : me * piece_)
                      : slots_.inbox(rank, payload_) + Lanes::index(rank, me) * lane_;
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
