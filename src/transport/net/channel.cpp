#include "transport/net/channel.hpp"

namespace closeranks::internal {

Channel::Channel(std::shared_ptr<Link> link, GroupId group, TrafficClass traffic_class)
    : link_(std::move(link)) {
  const std::lock_guard lock(link_->mutex_);
  flow_ = link_->find_flow(group, traffic_class);
}

void Channel::post(FrameHeader::Kind kind, Bytes body) {
  if (body.size() > kLongestMessage) throw Error("a message is too long for a link");
  link_->want();
  const std::lock_guard lock(link_->mutex_);
  flow_->outbox.push_back({kind, std::move(body)});
  link_->writer_.offer(flow_);
  link_->move_bytes(false);
}

std::optional<Bytes> Channel::take_message() {
  const std::lock_guard lock(link_->mutex_);
  if (flow_->inbox.empty()) return std::nullopt;
  Bytes message = std::move(flow_->inbox.front());
  flow_->inbox.pop_front();
  return message;
}

std::uint64_t Channel::send(const Region& region) {
  link_->want();
  const std::lock_guard lock(link_->mutex_);
  if (region.bytes() != 0) flow_->sending.push_back(region);
  link_->writer_.offer(flow_);
  link_->move_bytes(false);
  return flow_->queued += region.bytes();
}

// The grant waits for the next poll, so that it can ride on a frame that is sent before then.
std::uint64_t Channel::expect(const Region& region) {
  link_->want();
  const std::lock_guard lock(link_->mutex_);
  flow_->expect(region);
  link_->writer_.offer(flow_);
  return flow_->expected;
}

Channel::Status Channel::status() const {
  const std::lock_guard lock(link_->mutex_);
  return {!flow_->inbox.empty(), flow_->sent, flow_->received, flow_->sent == flow_->queued,
          flow_->receiving.empty()};
}

bool Channel::delivered() const {
  const std::lock_guard lock(link_->mutex_);
  return link_->delivered(*flow_);
}

bool Channel::draining() const {
  const std::lock_guard lock(link_->mutex_);
  return link_->all_written(*flow_) && !link_->delivered(*flow_);
}

bool Channel::poll() {
  const std::lock_guard lock(link_->mutex_);
  if (link_->stream_) link_->attend();
  link_->move_bytes(true);
  return std::exchange(events_seen_, flow_->events) != flow_->events;
}

void Channel::send_receipt() {
  const std::lock_guard lock(link_->mutex_);
  if (link_->reader_.receipt().due == Receipt::Due::now) link_->move_bytes(false);
}

void Channel::arm(Sleepers kind) {
  const std::lock_guard lock(link_->mutex_);
  if (kind == kProgressThread) {
    flow_->armed = &link_->services_.doorbell;
    link_->has_armed_flows_ = true;
  } else {
    link_->callers_asleep_ = true;
  }
  link_->watch();
}

void Channel::abandon() {
  const std::lock_guard lock(link_->mutex_);
  link_->abandon(*flow_);
}

}  // namespace closeranks::internal
