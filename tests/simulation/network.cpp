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

Time Network::due_time(const Parcel& parcel, int receiver) const {
  if (parcel.kind == Parcel::Kind::lost_touch) return parcel.arrival;
  const Time due = std::max(parcel.arrival, channel(parcel.sender, receiver).held_until);
  if (parcel.kind == Parcel::Kind::letter) return due;
  // Confirming a death takes a round trip to its host.
  return std::max(due, channel(receiver, parcel.sender).held_until);
}

void Network::post(int receiver, Parcel parcel) {
  const Time due = due_time(parcel, receiver);
  if (dead_[receiver] || due >= kForever) return;
  stage_.wake(receiver, due);
  inboxes_[receiver].push_back(std::move(parcel));
}

void Network::send(int sender, int receiver, Bytes letter, Time departure) {
  Channel& path = channel(sender, receiver);
  path.last_arrival =
      std::max(path.last_arrival, departure + 1 + stage_.random.below(path.latency + 1));
  post(receiver, {Parcel::Kind::letter, sender, path.last_arrival, std::move(letter)});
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
    post(receiver, {Parcel::Kind::lost_touch, sender, stage_.now + delay});
  }
}

void Network::crash(int process, bool loses_letters, bool confirmed) {
  Random& random = stage_.random;
  dead_[process] = true;
  inboxes_[process].clear();
  for (int receiver = 0; receiver < size_; ++receiver) {
    std::vector<Parcel>& inbox = inboxes_[receiver];
    const auto is_its_letter = [process](const Parcel& parcel) {
      return parcel.sender == process && parcel.kind == Parcel::Kind::letter;
    };
    auto spared = loses_letters ? 0 : random.below(std::ranges::count_if(inbox, is_its_letter) + 1);
    std::erase_if(inbox, [&](const Parcel& each) { return is_its_letter(each) && --spared < 0; });
    if (!confirmed) continue;
    const Time delay = random.below(stage_.scenario.confirmation + 1);
    post(receiver, {Parcel::Kind::death, process, stage_.now + delay});
  }
}

}  // namespace closeranks::internal::simulation
