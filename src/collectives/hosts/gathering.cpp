#include <algorithm>

#include "collectives/hosts/hosts.hpp"

namespace closeranks::internal {
namespace {

ByteSpan first_blobs(ByteSpan blobs, int count) {
  Reader reader(blobs);
  while (count-- > 0) reader.take_list();
  return blobs.first(blobs.size() - reader.rest().size());
}

}  // namespace

// Bruck's all-gather: a leader holds the blobs of a run of hosts that starts with its own, and each
// exchange doubles the run.
Task gather_from_hosts(Exchange& exchange, ByteSpan own, HostBlobs& all) {
  const Topology& topology = exchange.topology();
  const int hosts = topology.hosts();
  const int here = topology.own_host();
  const bool leads = topology.own_place() == 0;
  Courier& courier = exchange.courier();
  Slots& slots = exchange.slots();

  all.storage.clear();
  if (leads) put_list(all.storage, own);
  for (int held = 1; leads && held < hosts; held *= 2) {
    const int source = topology.leader_of((here + held) % hosts);
    Bytes message;
    put(message, exchange.call_number());
    append(message, first_blobs(all.storage, std::min(held, hosts - held)));
    courier.send_message(topology.leader_of((here + hosts - held) % hosts), std::move(message));
    courier.need_message(source);
    if (2 * held >= hosts) courier.need_everything();
    co_await courier.arrival();
    message = courier.take_message(source);
    Reader reader(message);
    if (reader.get<std::uint64_t>() != exchange.call_number()) throw Error("a peer is out of step");
    append(all.storage, reader.rest());
  }

  const std::size_t room = slots.capacity();
  std::size_t total = all.storage.size();
  for (std::size_t offset = 0; slots.size() > 1 && (offset == 0 || offset < total);
       offset += room) {
    if (leads)
      Region(all.storage.data(), total)
          .read(offset, std::min(room, total - offset), slots.outbox(room));
    co_await exchange.step_with(total);
    total = slots.stamp(0)[0];
    if (!leads) append(all.storage, {slots.inbox(0, room), std::min(room, total - offset)});
  }

  all.by_host.resize(hosts);
  Reader reader(all.storage);
  for (int turn = 0; turn < hosts; ++turn) all.by_host[(here + turn) % hosts] = reader.take_list();
}

}  // namespace closeranks::internal
