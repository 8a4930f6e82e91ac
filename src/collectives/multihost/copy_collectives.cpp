#include <algorithm>

#include "collectives/algorithms.hpp"
#include "collectives/multihost/multihost.hpp"

namespace closeranks::internal {
namespace {

/// The way of one rank's piece over the hosts: a tree that has the rank's own host at its top.
struct Relay {
  Relay(const Topology& topology, int source, int fan_out) {
    const int hosts = topology.hosts();
    const auto proxy_at = [&](int node) {
      return topology.proxy((topology.host_of(source) + node) % hosts, source);
    };
    const int node = (topology.own_host() + hosts - topology.host_of(source)) % hosts;
    if (node != 0) from = proxy_at((node - 1) / fan_out);
    for (int child = node * fan_out + 1; child <= (node + 1) * fan_out && child < hosts; ++child) {
      to.push_back(proxy_at(child));
    }
  }

  int from = -1;
  std::vector<int> to;
  std::uint64_t start = 0;  ///< Where the piece begins in the bytes that come from `from`.
};

Region piece_at(const std::vector<Region>& regions, bool is_pieces, bool applies, int rank) {
  if (regions.empty()) return {};
  if (is_pieces) return regions[rank];
  return applies ? regions[0] : Region();
}

}  // namespace

Region piece_for(const CollectiveContext& context, int rank) {
  const Call& call = context.call();
  return piece_at(context.inputs(), call.traits().input == Form::pieces,
                  call.collective != Collective::gather || rank == call.root, rank);
}

Region piece_from(const CollectiveContext& context, int rank) {
  const Call& call = context.call();
  return piece_at(context.outputs(), call.traits().output == Form::pieces, rank == call.root, rank);
}

std::vector<Region> all_pieces(const CollectiveContext& context,
                               Region (*piece)(const CollectiveContext&, int)) {
  std::vector<Region> pieces(context.size());
  for (int rank = 0; rank < context.size(); ++rank) pieces[rank] = piece(context, rank);
  return pieces;
}

std::vector<Region> split_evenly(const Region& whole, std::size_t ranks) {
  constexpr std::size_t kSmallestPiece = 8 << 10;
  const std::size_t piece =
      std::max(kSmallestPiece, round_up((whole.bytes() + ranks - 1) / ranks, kCacheLine));
  std::vector<Region> pieces(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) pieces[rank] = whole.range(rank * piece, piece);
  return pieces;
}

// A chain needs the least bandwidth of each host, and a tree the fewest hops.
int broadcast_fan_out(const CollectiveContext& context) {
  constexpr std::size_t kBytesWorthAHop = 256 << 10;
  return context.outputs()[0].bytes() >= context.topology().hosts() * kBytesWorthAHop ? 1 : 2;
}

void copy_own_piece(CollectiveContext& context) {
  const Region input = piece_for(context, context.rank());
  const Region output = piece_from(context, context.rank());
  const std::size_t room = context.slots().capacity();
  for (std::size_t offset = 0; offset < output.bytes(); offset += room) {
    context.copy_engine().copy(input, output, offset, output.clip(offset, room),
                               context.slots().outbox(room));
  }
}

// A proxy receives a piece straight into its own output, and from there passes it on.
Task all_gatherv(CollectiveContext& context, std::span<const Region> pieces, int fan_out,
                 OverlappedWork overlapped) {
  const Topology& topology = context.topology();
  NetTransfers& net = context.net();
  Slots& slots = context.slots();
  const auto own = static_cast<std::size_t>(topology.local_rank());
  std::vector<Relay> relays;
  for (const int source : topology.proxied()[own]) {
    Relay& relay = relays.emplace_back(topology, source, fan_out);
    const Region& piece = pieces[source];
    if (relay.from < 0 || piece.bytes() == 0) continue;
    relay.start = net.expect(relay.from, piece).position - piece.bytes();
  }
  if (pieces[topology.rank()].bytes() != 0) {
    for (const int target : relays[0].to) net.send(target, pieces[topology.rank()]);
  }
  if (overlapped) overlapped();

  const std::size_t room = slots.capacity();
  std::vector<Region> parts(slots.size());
  for (int turn = 0; turn < topology.most_proxied(); ++turn) {
    for (std::size_t offset = 0;; offset += room) {
      for (std::size_t local = 0; local < parts.size(); ++local) {
        const std::vector<int>& sources = topology.proxied()[local];
        parts[local] =
            turn < std::ssize(sources) ? pieces[sources[turn]].range(offset, room) : Region();
      }
      if (std::ranges::max(parts, {}, &Region::bytes).bytes() == 0) break;
      if (turn != 0 && parts[own].bytes() != 0) {
        const Relay& relay = relays[turn];
        net.need_received({relay.from, relay.start + offset + parts[own].bytes()});
        co_await net.arrival();
        for (const int target : relay.to) net.send(target, parts[own]);
      }
      if (slots.size() == 1) continue;
      parts[own].read(0, parts[own].bytes(), slots.outbox(room));
      co_await context.step();
      for (std::size_t local = 0; local < parts.size(); ++local) {
        if (local != own)
          parts[local].write(0, parts[local].bytes(), slots.inbox(static_cast<int>(local), room));
      }
    }
  }
}

// No two ranks want the same bytes, so remote pieces go straight from rank to rank.
Task all_to_allv(CollectiveContext& context, std::span<const Region> outgoing,
                 std::span<const Region> incoming, std::size_t largest, OverlappedWork overlapped) {
  const Topology& topology = context.topology();
  for (int turn = 1; turn < topology.size(); ++turn) {
    const int other = (topology.rank() + turn) % topology.size();
    if (topology.is_local(other)) continue;
    if (incoming[other].bytes() != 0) context.net().expect(other, incoming[other]);
    if (outgoing[other].bytes() != 0) context.net().send(other, outgoing[other]);
  }
  if (overlapped) overlapped();

  Slots& slots = context.slots();
  const std::size_t lane = lane_width(slots, slots.capacity(), slots.size());
  for (std::size_t offset = 0; slots.size() > 1 && offset < largest; offset += lane) {
    for (int local = 0; local < slots.size(); ++local) {
      if (local == slots.rank()) continue;
      const Region& piece = outgoing[topology.host_ranks()[local]];
      piece.read(offset, piece.clip(offset, lane), slots.outbox(slots.capacity()) + local * lane);
    }
    co_await context.step();
    for (int local = 0; local < slots.size(); ++local) {
      if (local == slots.rank()) continue;
      const Region& piece = incoming[topology.host_ranks()[local]];
      piece.write(offset, piece.clip(offset, lane),
                  slots.inbox(local, slots.capacity()) + slots.rank() * lane);
    }
  }
}

}  // namespace closeranks::internal
