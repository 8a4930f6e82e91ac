#include "collectives/multihost/algorithms.hpp"

#include <algorithm>
#include <list>

#include "collectives/multihost/all_gather.hpp"
#include "collectives/multihost/partials.hpp"
#include "collectives/multihost/reduce_scatter.hpp"
#include "collectives/tuning.hpp"

namespace closeranks::internal {

std::vector<Region> split_evenly(const Region& whole, std::size_t ranks) {
  const std::size_t piece = std::max(tuning::kSmallestOwnedPiece,
                                     round_up((whole.bytes() + ranks - 1) / ranks, kCacheLine));
  std::vector<Region> pieces(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) pieces[rank] = whole.range(rank * piece, piece);
  return pieces;
}

Task reduce_scatterv(CollectiveContext& context, PartialFormat& partials,
                     std::span<const Region> pieces, Region output) {
  ReduceScatter reduction(context, partials, pieces, output);
  for (std::size_t index = 0; index < reduction.chunks() + tuning::kChunksAhead; ++index) {
    if (index < reduction.chunks()) co_await reduction.start(index);
    if (index >= tuning::kChunksAhead) co_await reduction.finish(index - tuning::kChunksAhead);
  }
}

Task all_gatherv(CollectiveContext& context, std::span<const Region> pieces, int fan_out,
                 OverlappedWork overlapped) {
  AllGather gather(context, {pieces.begin(), pieces.end()}, fan_out);
  if (overlapped) overlapped();
  co_await gather.finish();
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

// One pipeline: a chunk's result goes out while it is still in the cache, and the partials of later
// chunks keep the network busy for the round trip.
Task all_reduce(CollectiveContext& context) {
  constexpr std::size_t kAhead = tuning::kChunksAhead;
  const std::vector<Region> inputs = split_evenly(context.inputs()[0], context.size());
  const std::vector<Region> outputs = split_evenly(context.outputs()[0], context.size());
  ReduceScatter reduction(context, Partials::of(context), inputs, outputs[context.rank()]);
  const std::size_t chunks = reduction.chunks();
  std::list<AllGather> gathers;
  for (std::size_t index = 0; index < chunks + 2 * kAhead; ++index) {
    if (index < chunks) co_await reduction.start(index);
    if (index >= kAhead && index < chunks + kAhead) {
      co_await reduction.finish(index - kAhead);
      std::vector<Region> results = outputs;
      for (Region& piece : results) piece = reduction.part(index - kAhead, piece);
      gathers.emplace_back(context, std::move(results), context.topology().hosts());
    }
    if (index < 2 * kAhead) continue;
    co_await gathers.front().finish();
    gathers.pop_front();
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
