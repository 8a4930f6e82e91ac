#include "network.hpp"

namespace closeranks::internal::simulation {

Network::Network(Stage& stage)
    : stage_(stage),
      size_(stage.scenario.size()),
      channels_(size_ * size_, {stage.scenario.latency}),
      inboxes_(size_),
      dead_(size_) {
  if (!stage.scenario.slow_channels) return;
  for (Channel& each : channels_) {
    if (stage.random.one_in(4)) each.latency = stage.scenario.limit * 2 / 5;
  }
}

Time Network::due_time(const Delivery& delivery, int receiver) const {
  if (delivery.kind == Delivery::Kind::lost_touch) return delivery.arrival;
  const Time due = std::max(delivery.arrival, channel(delivery.sender, receiver).held_until);
  if (delivery.kind == Delivery::Kind::message) return due;
  // Confirming a death takes a round trip to its host.
  return std::max(due, channel(receiver, delivery.sender).held_until);
}

void Network::post(int receiver, Delivery delivery) {
  const Time due = due_time(delivery, receiver);
  if (dead_[receiver] || due >= kForever) return;
  stage_.wake(receiver, due);
  inboxes_[receiver].push_back(std::move(delivery));
}

void Network::send(int sender, int receiver, Bytes message, Time departure) {
  Channel& path = channel(sender, receiver);
  path.last_arrival =
      std::max(path.last_arrival, departure + 1 + stage_.random.below(path.latency + 1));
  post(receiver, {Delivery::Kind::message, sender, path.last_arrival, std::move(message)});
}

void Network::hold(int sender, int receiver, Time until) {
  Time& held_until = channel(sender, receiver).held_until;
  held_until = std::max(held_until, until);
}

void Network::sever(int one, int other) {
  for (const auto& [sender, receiver] : {std::pair(one, other), std::pair(other, one)}) {
    hold(sender, receiver, kForever);
    // An end that is never told has only the silence to go by.
    if (stage_.random.one_in(4)) continue;
    const Time delay = stage_.random.below(stage_.scenario.latency + 1);
    post(receiver, {Delivery::Kind::lost_touch, sender, stage_.now + delay});
  }
}

void Network::crash(int process, bool loses_messages, bool confirmed) {
  Random& random = stage_.random;
  dead_[process] = true;
  inboxes_[process].clear();
  for (int receiver = 0; receiver < size_; ++receiver) {
    std::vector<Delivery>& inbox = inboxes_[receiver];
    const auto is_its_message = [process](const Delivery& delivery) {
      return delivery.sender == process && delivery.kind == Delivery::Kind::message;
    };
    auto spared =
        loses_messages ? 0 : random.below(std::ranges::count_if(inbox, is_its_message) + 1);
    std::erase_if(inbox,
                  [&](const Delivery& each) { return is_its_message(each) && --spared < 0; });
    if (!confirmed) continue;
    const Time delay = random.below(stage_.scenario.confirmation + 1);
    post(receiver, {Delivery::Kind::death, process, stage_.now + delay});
  }
}

}  // namespace closeranks::internal::simulation
