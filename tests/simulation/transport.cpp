#include "transport.hpp"

namespace closeranks::internal::simulation {

Transport::Transport(Stage& stage, Network& network, int self)
    : stage_(stage),
      network_(network),
      self_(self),
      ends_(stage.scenario.size()),
      sent_(ends_.size()),
      received_(ends_.size()) {
  for (int peer = 0; peer < std::ssize(ends_); ++peer) {
    if (network.local(self, peer)) continue;
    ends_[peer] = std::make_unique<LinkEnd>(stage, network, services_, self, peer);
  }
}

void Transport::send(int receiver, ByteSpan message, Time departure) {
  Bytes numbered;
  numbered.reserve(message.size() + sizeof sent_[receiver]);
  append(numbered, message);
  put(numbered, sent_[receiver]++);
  if (!ends_[receiver]) {
    return network_.send(receiver, {Packet::Kind::message, self_, 0, {}, 0, std::move(numbered)},
                         departure);
  }
  const bool was_at_rest = ends_[receiver]->at_rest();
  ends_[receiver]->send(std::move(numbered), departure);
  if (was_at_rest && !ends_[receiver]->at_rest()) stage_.wake(self_, stage_.now);
}

void Transport::note_overdue(int peer) {
  if (!ends_[peer] || ends_[peer]->link().connection() != ConnectionState::up) return;
  ends_[peer]->note_overdue();
  stage_.wake(self_, stage_.now);
}

std::vector<Mailbox::Item> Transport::receive(FailureDetector& detector, TimePoint clock) {
  using News = Mailbox::Item::Kind;
  std::vector<Mailbox::Item> items;
  for (Packet& packet : network_.deliver(self_)) {
    if (ends_[packet.sender]) {
      ends_[packet.sender]->take(packet, clock);
      continue;
    }
    const News kind = packet.kind == Packet::Kind::message ? News::message
                      : packet.kind == Packet::Kind::died  ? News::died
                                                           : News::drained;
    items.push_back({kind, static_cast<ProcessId>(packet.sender), std::move(packet.bytes)});
  }
  for (const std::unique_ptr<LinkEnd>& end : ends_) {
    if (!end || end->at_rest()) continue;
    if (end->advance(clock)) detector.hear(end->link().process(), clock);
    if (!end->at_rest()) stage_.wake(self_, stage_.now + stage_.scenario.limit / 25);
  }
  for (Mailbox::Item& item : mailbox_.take_all()) {
    if (item.kind != News::linked) items.push_back(std::move(item));
  }
  for (Mailbox::Item& item : items) {
    if (item.kind != News::message) continue;
    std::uint32_t& due = received_[item.process];
    demand(item.message.size() > sizeof due &&
               Reader(ByteSpan(item.message).last(sizeof due)).get<std::uint32_t>() == due++,
           "a message was lost, repeated or changed");
    item.message.resize(item.message.size() - sizeof due);
  }
  return items;
}

void Transport::die(bool loses_messages, bool host_too) {
  network_.crash(self_, host_too);
  for (int peer = 0; peer < std::ssize(ends_); ++peer) {
    if (ends_[peer]) {
      ends_[peer]->die(loses_messages, host_too);
    } else if (peer != self_) {
      // On its host, a process loses only the messages that it has yet to hand to the kernel.
      if (loses_messages) network_.lose_suffix(self_, peer, 0, false);
      network_.send(peer, {loses_messages ? Packet::Kind::died : Packet::Kind::drained, self_},
                    stage_.now);
    }
  }
}

}  // namespace closeranks::internal::simulation
