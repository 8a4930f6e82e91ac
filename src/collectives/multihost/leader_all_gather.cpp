#include "collectives/multihost/leader_all_gather.hpp"

#include <algorithm>

namespace closeranks::internal {
namespace {

Bytes join_blobs(std::uint64_t call, std::span<const ByteSpan> blobs) {
  std::size_t total = sizeof call;
  for (const ByteSpan blob : blobs) total += sizeof(std::uint64_t) + blob.size();
  Bytes message;
  message.reserve(total);
  put(message, call);
  for (const ByteSpan blob : blobs) put_list(message, blob);
  return message;
}

void parse_blobs(Bytes message, std::uint64_t call, int count, HostBlobs& all) {
  Reader reader(all.storage.emplace_back(std::move(message)));
  if (reader.get<std::uint64_t>() != call) throw Error("a peer is out of step");
  while (count-- > 0) all.by_host.push_back(reader.take_list());
}

// Bruck's all-gather: a leader holds the blobs of a run of hosts that starts with its own, and each
// exchange doubles the run.
Task all_gather_among_leaders(CollectiveContext& context, HostBlobs& all) {
  const Topology& topology = context.topology();
  const int hosts = topology.hosts();
  const int here = topology.own_host();
  NetTransfers& net = context.net();
  for (int held = 1; held < hosts; held *= 2) {
    const int count = std::min(held, hosts - held);
    const int source = topology.leader_of((here + held) % hosts);
    net.send_message(topology.leader_of((here + hosts - held) % hosts),
                     join_blobs(context.call_number(), std::span(all.by_host).first(count)));
    net.need_message(source);
    if (held + count == hosts) net.need_everything();
    co_await net.arrival();
    parse_blobs(net.take_message(source), context.call_number(), count, all);
  }
  std::rotate(all.by_host.begin(), all.by_host.end() - here, all.by_host.end());
}

Task broadcast_on_host(CollectiveContext& context, HostBlobs& all) {
  Slots& slots = context.slots();
  const bool leads = slots.rank() == 0;
  const std::size_t room = slots.capacity();
  Bytes message = leads ? join_blobs(0, all.by_host) : Bytes();
  std::size_t total = message.size();
  std::size_t offset = 0;
  do {
    if (leads) copy_bytes(slots.outbox(room), &message[offset], std::min(room, total - offset));
    co_await context.step_with(total);
    total = slots.stamp(0)[0];
    if (!leads) append(message, {slots.inbox(0, room), std::min(room, total - offset)});
    offset += room;
  } while (offset < total);
  if (!leads) parse_blobs(std::move(message), 0, context.topology().hosts(), all);
}

}  // namespace

Task all_gather_by_host(CollectiveContext& context, ByteSpan own, HostBlobs& all) {
  if (context.slots().rank() == 0) {
    all.by_host.push_back(own);
    co_await all_gather_among_leaders(context, all);
  }
  if (context.slots().size() > 1) co_await broadcast_on_host(context, all);
}

Task barrier_across_hosts(CollectiveContext& context) {
  co_await context.step();
  HostBlobs nothing;
  co_await all_gather_by_host(context, {}, nothing);
}

}  // namespace closeranks::internal
