#include "collectives/multihost/all_gather.hpp"

#include <algorithm>

namespace closeranks::internal {

AllGather::Relay::Relay(const Topology& topology, int source, int fan_out) {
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

// A proxy receives a piece straight into its own output, and forwards the piece from there.
AllGather::AllGather(CollectiveContext& context, std::vector<Region> pieces, int fan_out)
    : context_(context), pieces_(std::move(pieces)) {
  const Topology& topology = context.topology();
  for (const int source : topology.proxied()[topology.local_rank()]) {
    Relay& relay = relays_.emplace_back(topology, source, fan_out);
    const Region& piece = pieces_[source];
    if (relay.from < 0 || piece.bytes() == 0) continue;
    relay.start = context.net().expect(relay.from, piece).position - piece.bytes();
  }
  if (const Region& own = pieces_[topology.rank()]; own.bytes() != 0) {
    for (const int target : relays_[0].to) context.net().send(target, own);
  }
}

Task AllGather::finish() {
  const Topology& topology = context_.topology();
  NetTransfers& net = context_.net();
  Slots& slots = context_.slots();
  const auto own = static_cast<std::size_t>(topology.local_rank());
  const std::size_t room = slots.capacity();
  std::vector<Region> parts(slots.size());
  for (int round = 0; round < topology.most_proxied(); ++round) {
    for (std::size_t offset = 0;; offset += room) {
      for (std::size_t local = 0; local < parts.size(); ++local) {
        const std::vector<int>& sources = topology.proxied()[local];
        parts[local] =
            round < std::ssize(sources) ? pieces_[sources[round]].range(offset, room) : Region();
      }
      if (std::ranges::max(parts, {}, &Region::bytes).bytes() == 0) break;
      if (round != 0 && parts[own].bytes() != 0) {
        const Relay& relay = relays_[round];
        net.need_received({relay.from, relay.start + offset + parts[own].bytes()});
        co_await net.arrival();
        for (const int target : relay.to) net.send(target, parts[own]);
      }
      if (slots.size() == 1) continue;
      parts[own].read(0, parts[own].bytes(), slots.outbox(room));
      co_await context_.step();
      for (std::size_t local = 0; local < parts.size(); ++local) {
        if (local != own)
          parts[local].write(0, parts[local].bytes(), slots.inbox(static_cast<int>(local), room));
      }
    }
  }
}

}  // namespace closeranks::internal
