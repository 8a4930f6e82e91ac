#include "collectives/multihost/algorithms.hpp"

#include <algorithm>

#include "collectives/multihost/partials.hpp"
#include "collectives/tuning.hpp"

namespace closeranks::internal {

std::vector<Region> split_evenly(const Region& whole, std::size_t ranks) {
  const std::size_t piece = std::max(tuning::kSmallestOwnedPiece,
                                     round_up((whole.bytes() + ranks - 1) / ranks, kCacheLine));
  std::vector<Region> pieces(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) pieces[rank] = whole.range(rank * piece, piece);
  return pieces;
}

namespace multihost {
namespace {

void copy_own_piece(CollectiveContext& context) {
  const Region input = context.buffers().piece_for(context.rank());
  const Region output = context.buffers().piece_from(context.rank());
  const std::size_t room = context.slots().capacity();
  for (std::size_t offset = 0; offset < output.bytes(); offset += room) {
    context.copy_engine().copy(input, output, offset, output.clip(offset, room),
                               context.slots().outbox(room));
  }
}

}  // namespace

// A round's result goes out while it is still in the cache, and comes back to memory that has just
// been read.
Task all_reduce(CollectiveContext& context) {
  const Region& input = context.inputs()[0];
  const std::size_t round = tuning::kBytesPerRound * context.size();
  for (std::size_t start = 0; start < input.bytes(); start += round) {
    const std::vector<Region> inputs = split_evenly(input.range(start, round), context.size());
    const std::vector<Region> outputs =
        split_evenly(context.outputs()[0].range(start, round), context.size());
    co_await reduce_scatterv(context, Partials::of(context), inputs, outputs[context.rank()]);
    co_await all_gatherv(context, outputs, context.topology().hosts(), nullptr);
  }
}

Task reduce_scatter(CollectiveContext& context) {
  std::vector<Region> pieces = context.inputs();
  if (context.call().collective == Collective::reduce) {
    pieces.resize(context.size());
    std::swap(pieces[0], pieces[context.call().root]);
  }
  const Region output = context.outputs().empty() ? Region() : context.outputs()[0];
  co_await reduce_scatterv(context, Partials::of(context), pieces, output);
}

Task all_gather(CollectiveContext& context, int fan_out) {
  const std::vector<Region> pieces = context.buffers().all_pieces(&Buffers::piece_from);
  copy_own_piece(context);
  co_await all_gatherv(context, pieces, fan_out, nullptr);
}

Task all_to_all(CollectiveContext& context, std::size_t largest_on_host) {
  context.buffers().copy_inputs_that_outputs_reuse();
  const std::vector<Region> outgoing = context.buffers().all_pieces(&Buffers::piece_for);
  const std::vector<Region> incoming = context.buffers().all_pieces(&Buffers::piece_from);
  const OverlappedWork copy_own = [&] { copy_own_piece(context); };
  co_await all_to_allv(context, outgoing, incoming, largest_on_host, copy_own);
}

}  // namespace multihost
}  // namespace closeranks::internal
