#include "collectives/multihost/reduce_scatter.hpp"

#include <algorithm>

#include "collectives/shm/lanes.hpp"

namespace closeranks::internal {
namespace {

/// Every host must come to the same answer, so the answer follows the host that needs the most
/// room.
std::size_t elements_per_chunk(const Topology& topology, const PartialFormat& partials) {
  constexpr std::size_t kGrain = PartialFormat::kGrain;
  std::size_t incoming = 0;
  std::size_t outgoing = 0;
  for (int host = 0; host < topology.hosts(); ++host) {
    const std::size_t most_proxied = topology.size() / topology.ranks_on(host).size() + 2;
    incoming += partials.sent_bytes(host, kGrain);
    outgoing = std::max(outgoing, most_proxied * partials.sent_bytes(host, kGrain));
  }
  return std::min((tuning::kChunkScratch / std::max(incoming, outgoing) + 1) * kGrain,
                  tuning::kLargestChunk / partials.item_size());
}

}  // namespace

ReduceScatter::ReduceScatter(CollectiveContext& context, PartialFormat& partials,
                             std::span<const Region> pieces, const Region& output)
    : context_(context),
      partials_(partials),
      pieces_(pieces),
      output_(output),
      limit_(elements_per_chunk(context.topology(), partials)) {
  const Topology& topology = context.topology();
  const std::size_t longest = std::ranges::max(pieces, {}, &Region::bytes).bytes();
  chunks_ = (longest / partials.item_size() + limit_ - 1) / limit_;
  std::size_t incoming = partials.kept_bytes(limit_);
  for (int host = 0; host < topology.hosts(); ++host) {
    if (host != topology.own_host()) incoming += partials.sent_bytes(host, limit_);
  }
  const std::size_t outgoing =
      partials.same_as_input()
          ? 0
          : topology.most_proxied() * partials.sent_bytes(topology.own_host(), limit_);
  const std::span used = std::span(ring_).first(std::min(chunks_, ring_.size()));
  std::byte* scratch = context.scratch(used.size() * (incoming + outgoing));
  for (Chunk& chunk : used) {
    chunk = {scratch, scratch + incoming};
    scratch += incoming + outgoing;
  }
  for (int owner = 0; partials.same_as_input() && owner < context.size(); ++owner) {
    overwrites_sent_input_ |= owner != context.rank() && pieces[owner].may_overlap(output);
  }
}

void ReduceScatter::expect_partials(std::size_t index) {
  Chunk& chunk = chunk_at(index);
  const Topology& topology = context_.topology();
  const std::size_t count = own_count(index);
  std::byte* next = chunk.incoming + partials_.kept_bytes(count);
  chunk.by_host.assign(topology.hosts(), chunk.incoming);
  for (int host = 0; count != 0 && host < topology.hosts(); ++host) {
    if (host == topology.own_host()) continue;
    const Region room(next, partials_.sent_bytes(host, count));
    chunk.expected.push_back(context_.net().expect(topology.proxy(host, topology.rank()), room));
    chunk.by_host[host] = next;
    next += room.bytes();
  }
}

void ReduceScatter::send_input_as_it_is(std::size_t index) {
  Chunk& chunk = chunk_at(index);
  chunk.sent.clear();
  const Topology& topology = context_.topology();
  for (const int owner : topology.proxied()[0]) {
    const Region part = this->part(index, pieces_[owner]);
    if (owner != topology.rank()) {
      if (part.bytes() != 0) chunk.sent.push_back(context_.net().send(owner, part));
    } else if (part.contiguous()) {
      chunk.by_host[topology.own_host()] = part.at(0);
    } else {
      part.read(0, part.bytes(), chunk.incoming);
    }
  }
}

// In each round, every rank of the host reduces the host's inputs for one owner: first for itself,
// then for the remote ranks that it is the proxy for.
Task ReduceScatter::send_host_partials(std::size_t index) {
  Chunk& chunk = chunk_at(index);
  const Topology& topology = context_.topology();
  Slots& slots = context_.slots();
  const std::size_t item_size = partials_.item_size();
  // With the most ranks, a lane has no room for a grain of the widest items. Those are never
  // compressed, so a smaller multiple does for them.
  const std::size_t grain = std::min<std::size_t>(item_size, sizeof(float)) * PartialFormat::kGrain;
  const std::size_t lane = lane_width(slots, slots.capacity(), slots.size()) / grain * grain;
  const auto own = static_cast<std::size_t>(topology.local_rank());
  std::vector<Region> parts(slots.size());
  std::byte* outgoing = chunk.outgoing;

  for (int round = 0; round < topology.most_proxied(); ++round) {
    std::size_t longest = 0;
    for (std::size_t local = 0; local < parts.size(); ++local) {
      const std::vector<int>& owners = topology.proxied()[local];
      parts[local] = round < std::ssize(owners) ? part(index, pieces_[owners[round]]) : Region();
      longest = std::max(longest, parts[local].bytes());
    }
    const std::size_t count = parts[own].bytes() / item_size;
    std::byte* partials = round == 0 ? chunk.incoming : outgoing;
    for (std::size_t offset = 0; offset < longest; offset += lane) {
      for (std::size_t local = 0; local < parts.size(); ++local) {
        parts[local].read(offset, parts[local].clip(offset, lane),
                          slots.outbox(slots.capacity()) + local * lane);
      }
      co_await context_.step();
      partials_.make(own * lane, {partials, offset / item_size,
                                  parts[own].clip(offset, lane) / item_size, count, round == 0});
    }
    if (round == 0 || count == 0) continue;
    const int owner = topology.proxied()[own][round];
    const Region made(partials, partials_.sent_bytes(topology.own_host(), count));
    chunk.sent.push_back(context_.net().send(owner, made));
    outgoing += made.bytes();
  }
}

void ReduceScatter::need_sent(Chunk& chunk) {
  for (const NetTransfers::Mark mark : chunk.sent) context_.net().need_sent(mark);
  chunk.sent.clear();
}

Task ReduceScatter::start(std::size_t index) {
  expect_partials(index);
  if (partials_.same_as_input()) {
    send_input_as_it_is(index);
    co_return;
  }
  // The link may have to replay the partials that this chunk's scratch memory last held.
  need_sent(chunk_at(index));
  co_await context_.net().arrival();
  co_await send_host_partials(index);
}

Task ReduceScatter::finish(std::size_t index) {
  Chunk& chunk = chunk_at(index);
  if (overwrites_sent_input_) need_sent(chunk);
  for (const NetTransfers::Mark mark : chunk.expected) context_.net().need_received(mark);
  chunk.expected.clear();
  co_await context_.net().arrival();
  partials_.finish(
      chunk.by_host, own_count(index),
      output_.range(partials_.result_bytes(index * limit_), partials_.result_bytes(limit_)));
}

}  // namespace closeranks::internal
