// These run the plain algorithms on encoded bytes, a round at a time. A rank decodes its own piece
// too, so that all ranks have the same bits.

#include "collectives/compressed/algorithms.hpp"

#include <algorithm>

#include "base/system.hpp"
#include "collectives/compressed/encoded_pieces.hpp"
#include "collectives/compressed/encoded_sums.hpp"
#include "collectives/multihost/algorithms.hpp"
#include "collectives/tuning.hpp"

namespace closeranks::internal::compressed {
namespace {

/// How a call is cut into rounds. All ranks come to the same answer.
struct Rounds {
  Rounds(const CollectiveContext& context, std::size_t pieces, std::size_t largest)
      : item_size(typical_array(context).item_size()) {
    const std::size_t wanted = std::max(tuning::kElementsPerCompressedRound / pieces,
                                        tuning::kFewestElementsPerCompressedPiece);
    limit = round_up(std::clamp<std::size_t>(largest / item_size, 1, wanted), WireCodec::kBlock);
    count = (largest + limit * item_size - 1) / (limit * item_size);
    room = EncodedPieces::bytes(pieces, limit);
  }

  Region part(std::size_t round, const Region& piece) const {
    return piece.range(round * limit * item_size, limit * item_size);
  }
  std::vector<Region> parts(std::size_t round, std::vector<Region> pieces) const {
    for (Region& piece : pieces) piece = part(round, piece);
    return pieces;
  }

  std::size_t item_size;
  std::size_t limit;  ///< Elements of one piece in one round.
  std::size_t count;
  std::size_t room;
};

}  // namespace

Task all_reduce(CollectiveContext& context) {
  const std::vector<Region> inputs = split_evenly(context.inputs()[0], context.size());
  const std::vector<Region> outputs = split_evenly(context.outputs()[0], context.size());
  const Rounds rounds(context, context.size(), inputs[0].bytes());
  EncodedPieces results(context, context.scratch<EncodedPieces>(rounds.room), rounds.room);
  EncodedSums sums(context, /*encoded_result=*/true);
  for (std::size_t round = 0; round < rounds.count; ++round) {
    const std::vector<Region>& encoded = results.lay_out(round, rounds.parts(round, outputs));
    const std::vector<Region> parts = rounds.parts(round, inputs);
    co_await reduce_scatterv(context, sums, parts, encoded[context.rank()]);
    const OverlappedWork decode = [&] {
      if (round != 0) results.decode_all(round - 1);
    };
    co_await all_gatherv(context, encoded, context.topology().hosts(), decode);
    context.net().need_all_moved();
    co_await context.net().arrival();
  }
  if (rounds.count != 0) results.decode_all(rounds.count - 1);
}

Task reduce_scatter(CollectiveContext& context) {
  EncodedSums sums(context, /*encoded_result=*/false);
  co_await reduce_scatterv(context, sums, context.inputs(), context.outputs()[0]);
}

Task all_gather(CollectiveContext& context, int fan_out) {
  const bool from_root = context.call().collective == Collective::broadcast;
  const std::vector<Region> outputs = context.buffers().all_pieces(&Buffers::piece_from);
  const Region input = context.buffers().piece_for(context.rank());
  const Rounds rounds(context, from_root ? 1 : context.size(), context.largest_aux());
  EncodedPieces pieces(context, context.scratch<EncodedPieces>(rounds.room), rounds.room);
  const auto prepare = [&](std::size_t round) {
    pieces.lay_out(round, rounds.parts(round, outputs));
    pieces.encode(round, context.rank(), rounds.part(round, input));
  };
  prepare(0);
  for (std::size_t round = 0; round < rounds.count; ++round) {
    const OverlappedWork decode_and_encode = [&] {
      if (round != 0) pieces.decode_all(round - 1);
      prepare(round + 1);
    };
    co_await all_gatherv(context, pieces.encoded(round), fan_out, decode_and_encode);
    context.net().need_all_moved();
    co_await context.net().arrival();
  }
  if (rounds.count != 0) pieces.decode_all(rounds.count - 1);
}

Task all_to_all(CollectiveContext& context) {
  const int self = context.rank();
  const Rounds rounds(context, context.size(), context.largest_aux());
  std::byte* memory = context.scratch<EncodedPieces>(2 * rounds.room);
  EncodedPieces outgoing(context, memory, rounds.room);
  EncodedPieces incoming(context, memory + rounds.room, rounds.room);
  const auto prepare = [&](std::size_t round) {
    const std::vector<Region> parts = rounds.parts(round, context.inputs());
    outgoing.lay_out(round, parts);
    for (int rank = 0; rank < context.size(); ++rank) outgoing.encode(round, rank, parts[rank]);
    incoming.lay_out(round, rounds.parts(round, context.outputs()))[self] =
        outgoing.encoded(round)[self];
  };
  prepare(0);
  for (std::size_t round = 0; round < rounds.count; ++round) {
    const OverlappedWork decode_and_encode = [&] {
      if (round != 0) incoming.decode_all(round - 1);
      prepare(round + 1);
    };
    co_await all_to_allv(context, outgoing.encoded(round), incoming.encoded(round),
                         WireCodec::bytes(rounds.limit), decode_and_encode);
    context.net().need_all_moved();
    co_await context.net().arrival();
  }
  if (rounds.count != 0) incoming.decode_all(rounds.count - 1);
}

}  // namespace closeranks::internal::compressed
