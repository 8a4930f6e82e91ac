#include "network.hpp"

namespace closeranks::internal::simulation {

Network::Network(Stage& stage)
    : stage_(stage),
      size_(stage.scenario.size()),
      paths_(size_ * size_, {stage.scenario.latency}),
      inboxes_(size_),
      dead_(size_) {
  if (!stage.scenario.slow_channels) return;
  for (Way& each : paths_) {
    if (stage.random.one_in(4)) each.latency = stage.scenario.limit * 2 / 5;
  }
}

bool Network::connects(int dialler, int listener) const {
  const auto clear = [this](const Way& each) {
    return stage_.now >= std::max(each.held_until, each.rejected_until);
  };
  return !dead(listener) && clear(path(dialler, listener)) && clear(path(listener, dialler));
}

Time Network::due_time(const Packet& packet, int receiver) const {
  const Way& way = path(packet.sender, receiver);
  const bool backed_off = packet.connection <= way.held_connections;
  return std::max(packet.arrival, backed_off ? way.retransmitted_at : way.held_until);
}

void Network::answer_with_reset(int receiver, const Packet& packet) {
  if (packet.kind == Packet::Kind::reset || local(packet.sender, receiver)) return;
  send(packet.sender, {Packet::Kind::reset, receiver, packet.connection}, stage_.now);
}

void Network::send(int receiver, Packet packet, Time departure) {
  Way& way = path(packet.sender, receiver);
  const bool held = stage_.now < way.held_until;
  if (packet.kind == Packet::Kind::hello && held) return;
  if (packet.kind != Packet::Kind::reset) {
    if (stage_.now < way.rejected_until) way.rejected.push_back(packet.connection);
    if (std::ranges::count(way.rejected, packet.connection) != 0) {
      stage_.tally.count(Path::refusal, packet.kind == Packet::Kind::hello);
      return answer_with_reset(receiver, packet);
    }
  }
  if (dead_[receiver] == Death::process && !held) answer_with_reset(receiver, packet);
  packet.arrival = departure + 1 + stage_.random.below(way.latency + 1);
  // Only the FIN of a liveness connection has nothing before it that it must not overtake.
  if (packet.kind != Packet::Kind::fin || packet.purpose != Purpose::liveness) {
    packet.arrival = way.last_arrival = std::max(way.last_arrival, packet.arrival);
  }
  const Time due = due_time(packet, receiver);
  if (dead(receiver) || due >= kForever) return;
  stage_.wake(receiver, due);
  inboxes_[receiver].push_back(std::move(packet));
}

void Network::lose_suffix(int sender, int receiver, std::uint64_t connection, bool all) {
  std::vector<Packet>& inbox = inboxes_[receiver];
  const auto belongs = [&](const Packet& packet) {
    return packet.sender == sender && packet.connection == connection;
  };
  auto spared = all ? 0 : stage_.random.below(std::ranges::count_if(inbox, belongs) + 1);
  std::erase_if(inbox, [&](const Packet& each) { return belongs(each) && --spared < 0; });
}

void Network::hold(int sender, int receiver, Time until) {
  Way& way = path(sender, receiver);
  way.held_until = std::max(way.held_until, until);
  const Time back_off = until >= kForever ? 0 : stage_.random.below(until - stage_.now + 1);
  way.retransmitted_at = std::max(way.retransmitted_at, way.held_until + back_off);
  way.held_connections = connections_;
}

void Network::reject(int sender, int receiver, Time until) {
  Time& rejected_until = path(sender, receiver).rejected_until;
  rejected_until = std::max(rejected_until, until);
}

void Network::crash(int process, bool host_too) {
  dead_[process] = host_too ? Death::host : Death::process;
  for (const Packet& unread : std::exchange(inboxes_[process], {})) {
    if (!host_too && unread.kind == Packet::Kind::hello) answer_with_reset(process, unread);
  }
}

std::vector<Packet> Network::deliver(int receiver) {
  std::vector<Packet>& inbox = inboxes_[receiver];
  std::vector<Packet> arrived;
  auto kept = inbox.begin();
  for (Packet& packet : inbox) {
    const Time due = due_time(packet, receiver);
    if (due <= stage_.now) {
      arrived.push_back(std::move(packet));
    } else if (due < kForever) {
      stage_.wake(receiver, due);
      std::swap(*kept++, packet);
    }
  }
  inbox.erase(kept, inbox.end());
  return arrived;
}

}  // namespace closeranks::internal::simulation
