#pragma once

#include <array>
#include <span>
#include <vector>

#include "collectives/context.hpp"
#include "collectives/multihost/partial_format.hpp"
#include "collectives/tuning.hpp"

namespace closeranks::internal {

/// The stages of reduce_scatterv(), which goes through all pieces a chunk at a time. All ranks must
/// take the stages in the same order, and start no chunk more than kChunksAhead before its finish.
class ReduceScatter {
 public:
  ReduceScatter(CollectiveContext& context, PartialFormat& partials, std::span<const Region> pieces,
                const Region& output);

  std::size_t chunks() const { return chunks_; }
  /// The elements of `piece` that a chunk covers.
  Region part(std::size_t index, const Region& piece) const {
    return piece.range(index * limit_ * partials_.item_size(), limit_ * partials_.item_size());
  }
  /// Sends this host's partials to their owners.
  Task start(std::size_t index);
  /// Writes this rank's result.
  Task finish(std::size_t index);

 private:
  struct Chunk {
    std::byte* incoming;
    std::byte* outgoing;
    std::vector<const std::byte*> by_host;
    std::vector<NetTransfers::Mark> sent;
    std::vector<NetTransfers::Mark> expected;
  };

  Chunk& chunk_at(std::size_t index) { return ring_[index % ring_.size()]; }
  std::size_t own_count(std::size_t index) const {
    return part(index, pieces_[context_.rank()]).bytes() / partials_.item_size();
  }
  void need_sent(Chunk& chunk);
  void expect_partials(std::size_t index);
  void send_input_as_it_is(std::size_t index);
  Task send_host_partials(std::size_t index);

  CollectiveContext& context_;
  PartialFormat& partials_;
  std::span<const Region> pieces_;
  Region output_;
  std::size_t limit_;  ///< Elements of each piece in a chunk.
  std::size_t chunks_;
  bool overwrites_sent_input_ = false;
  std::array<Chunk, tuning::kChunksAhead + 1> ring_{};
};

}  // namespace closeranks::internal
