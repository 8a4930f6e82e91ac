#include <algorithm>
#include <array>

#include "collectives/multihost/algorithms.hpp"
#include "collectives/shm/lanes.hpp"
#include "collectives/tuning.hpp"

namespace closeranks::internal {
namespace {

/// The elements [first, first + limit) of every piece, on their way.
struct Chunk {
  std::size_t first;
  std::size_t limit;
  std::byte* incoming;
  std::byte* outgoing;
  std::vector<const std::byte*> by_host;
  std::vector<NetTransfers::Mark> sent;
  std::vector<NetTransfers::Mark> expected;
};

struct Job {
  Region part(const Chunk& chunk, int owner) const {
    return pieces[owner].range(chunk.first * partials.item_size(),
                               chunk.limit * partials.item_size());
  }
  std::size_t count(const Chunk& chunk, int owner) const {
    return part(chunk, owner).bytes() / partials.item_size();
  }

  CollectiveContext& context;
  std::span<const Region> pieces;
  PartialFormat& partials;
};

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

void expect_partials(Job& job, Chunk& chunk) {
  const Topology& topology = job.context.topology();
  const std::size_t count = job.count(chunk, topology.rank());
  std::byte* next = chunk.incoming + job.partials.kept_bytes(count);
  chunk.by_host.assign(topology.hosts(), chunk.incoming);
  for (int host = 0; count != 0 && host < topology.hosts(); ++host) {
    if (host == topology.own_host()) continue;
    const Region room(next, job.partials.sent_bytes(host, count));
    chunk.expected.push_back(job.context.net().expect(topology.proxy(host, topology.rank()), room));
    chunk.by_host[host] = next;
    next += room.bytes();
  }
}

void send_input_as_it_is(Job& job, Chunk& chunk) {
  const Topology& topology = job.context.topology();
  for (const int owner : topology.proxied()[0]) {
    const Region part = job.part(chunk, owner);
    if (owner != topology.rank()) {
      if (part.bytes() != 0) chunk.sent.push_back(job.context.net().send(owner, part));
    } else if (part.contiguous()) {
      chunk.by_host[topology.own_host()] = part.at(0);
    } else {
      part.read(0, part.bytes(), chunk.incoming);
    }
  }
}

// In each round, every rank of the host reduces the host's inputs for one owner: first for itself,
// then for the remote ranks that it is the proxy for.
Task send_host_partials(Job& job, Chunk& chunk) {
  const Topology& topology = job.context.topology();
  Slots& slots = job.context.slots();
  const std::size_t item_size = job.partials.item_size();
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
      parts[local] = round < std::ssize(owners) ? job.part(chunk, owners[round]) : Region();
      longest = std::max(longest, parts[local].bytes());
    }
    const std::size_t count = parts[own].bytes() / item_size;
    std::byte* partials = round == 0 ? chunk.incoming : outgoing;
    for (std::size_t offset = 0; offset < longest; offset += lane) {
      for (std::size_t local = 0; local < parts.size(); ++local) {
        parts[local].read(offset, parts[local].clip(offset, lane),
                          slots.outbox(slots.capacity()) + local * lane);
      }
      co_await job.context.step();
      job.partials.make(own * lane, {partials, offset / item_size,
                                     parts[own].clip(offset, lane) / item_size, count, round == 0});
    }
    if (round == 0 || count == 0) continue;
    const int owner = topology.proxied()[own][round];
    const Region made(partials, job.partials.sent_bytes(topology.own_host(), count));
    chunk.sent.push_back(job.context.net().send(owner, made));
    outgoing += made.bytes();
  }
}

}  // namespace

// Two chunks are under way at a time, so the network stays busy while one is being finished.
Task reduce_scatterv(CollectiveContext& context, PartialFormat& partials,
                     std::span<const Region> pieces, Region output) {
  const Topology& topology = context.topology();
  NetTransfers& net = context.net();
  Job job{context, pieces, partials};
  const std::size_t item_size = job.partials.item_size();
  const std::size_t longest = std::ranges::max(pieces, {}, &Region::bytes).bytes() / item_size;
  const std::size_t limit = elements_per_chunk(topology, job.partials);
  std::size_t incoming = partials.kept_bytes(limit);
  for (int host = 0; host < topology.hosts(); ++host) {
    if (host != topology.own_host()) incoming += partials.sent_bytes(host, limit);
  }
  const std::size_t outgoing =
      partials.same_as_input()
          ? 0
          : topology.most_proxied() * partials.sent_bytes(topology.own_host(), limit);
  std::byte* scratch = context.scratch(2 * (incoming + outgoing));
  std::array<Chunk, 2> chunks{};
  for (Chunk& chunk : chunks) {
    chunk = {0, limit, scratch, scratch + incoming};
    scratch += incoming + outgoing;
  }

  for (std::size_t index = 0; index * limit < longest + limit; ++index) {
    Chunk& next = chunks[index % 2];
    next.first = index * limit;
    expect_partials(job, next);
    if (job.partials.same_as_input()) {
      send_input_as_it_is(job, next);
    } else {
      co_await send_host_partials(job, next);
    }
    if (index == 0) continue;

    Chunk& due = chunks[(index - 1) % 2];
    for (const NetTransfers::Mark mark : due.sent) net.need_sent(mark);
    for (const NetTransfers::Mark mark : due.expected) net.need_received(mark);
    due.sent.clear();
    due.expected.clear();
    co_await net.arrival();
    partials.finish(due.by_host, job.count(due, topology.rank()),
                    output.range(partials.result_bytes(due.first), partials.result_bytes(limit)));
  }
}

}  // namespace closeranks::internal
