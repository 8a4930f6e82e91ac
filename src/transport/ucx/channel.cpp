#include "transport/ucx/channel.hpp"

#include <algorithm>
#include <cstring>

namespace closeranks::internal::ucx {
namespace {

// A part of the ring, so that filling, sending and emptying it overlap.
constexpr std::size_t kLargestPiece = Ring::kBytes / 4;
// Beyond this, small writes gather in the ring and leave together.
constexpr std::size_t kMostTransfers = 32;

ucp_request_param_t request_for(void* transfer) {
  return {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                          UCP_OP_ATTR_FIELD_MEMORY_TYPE,
          .user_data = transfer,
          .memory_type = UCS_MEMORY_TYPE_HOST};
}

}  // namespace

Channel::Channel(ChannelOwner& worker, Fd socket, std::uint64_t token)
    : worker_(worker),
      token_(token),
      outgoing_(worker.context()),
      incoming_(worker.context()),
      wire_up_(std::move(socket), worker.sockets(), {token, worker.address()}) {}

std::size_t Channel::put(std::span<const iovec> parts) {
  const std::size_t room = Ring::kBytes - (written_ - peer_consumed_);
  const std::size_t bytes = outgoing_.put(written_, parts, room);
  written_ += bytes;
  return bytes;
}

std::size_t Channel::get(std::span<const iovec> parts) {
  const std::size_t bytes = incoming_.get(consumed_, parts, arrived_ - consumed_);
  consumed_ += bytes;
  return bytes;
}

bool Channel::owes_room() const { return consumed_ - reported_consumed_ >= kLargestPiece; }

void Channel::on_socket_event() {
  if (closed_) return;
  if (const auto greeting = wire_up_.advance()) {
    peer_token_ = greeting->token;
    endpoint_ = worker_.endpoint_to(greeting->worker_address);
    if (endpoint_ == nullptr) close();
    send_due();
  }
  // The hang-up may overtake bytes, but none that the peer knew to be safe: those are in the ring.
  if (wire_up_.peer_gone()) close();
}

ucs_status_t Channel::on_message(const Header& header, void* data, std::size_t bytes,
                                 bool rendezvous) {
  if (closed_) return UCS_OK;
  const bool fits = header.position >= arrived_ && header.position - consumed_ < Ring::kBytes &&
                    bytes <= Ring::kBytes - (header.position - consumed_) &&
                    bytes <= Ring::bytes_before_wrap(header.position);
  if ((bytes > 0 && !fits) || header.arrived > sent_ || header.consumed > header.arrived) {
    close();
    return UCS_OK;
  }
  if (header.arrived > peer_arrived_) peer_arrived_ = header.arrived;
  if (header.consumed > peer_consumed_) peer_consumed_ = header.consumed;
  wake_on_news();
  if (bytes == 0) return UCS_OK;
  if (rendezvous) {
    fetch(header, data, bytes);
    return UCS_INPROGRESS;
  }
  std::memcpy(incoming_.at(header.position), data, bytes);
  note_arrival(header.position, bytes);
  return UCS_OK;
}

void Channel::send_due() {
  while (endpoint_ != nullptr && busy_.size() < kMostTransfers) {
    const std::size_t bytes =
        std::min<std::size_t>({written_ - sent_, Ring::bytes_before_wrap(sent_), kLargestPiece});
    if (bytes == 0 && arrived_ == reported_arrived_ && !owes_room()) return;
    send(bytes);
  }
}

void Channel::send(std::size_t bytes) {
  reported_arrived_ = arrived_;
  reported_consumed_ = consumed_.load();
  Transfer& transfer =
      begin_transfer({peer_token_, sent_, reported_arrived_, reported_consumed_}, 0);
  ucp_request_param_t request = request_for(&transfer);
  request.cb.send = on_finished;
  outgoing_.offer_registration(bytes, request);
  if (bytes == 0) {
    request.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    request.flags = UCP_AM_SEND_FLAG_EAGER;
  }
  sent_ += bytes;
  track(transfer, ucp().am_send_nbx(endpoint_, kMessageId, &transfer.header, sizeof(Header),
                                    outgoing_.at(transfer.header.position), bytes, &request));
}

void Channel::fetch(const Header& header, void* remote_data, std::size_t bytes) {
  Transfer& transfer = begin_transfer(header, bytes);
  ucp_request_param_t request = request_for(&transfer);
  request.cb.recv_am = [](void* finished, ucs_status_t status, std::size_t /*bytes*/, void* owner) {
    on_finished(finished, status, owner);
  };
  incoming_.offer_registration(bytes, request);
  track(transfer, ucp().am_recv_data_nbx(worker_.handle(), remote_data,
                                         incoming_.at(header.position), bytes, &request));
}

Channel::Transfer& Channel::begin_transfer(const Header& header, std::size_t bytes_to_receive) {
  if (spare_.empty()) spare_.emplace_back();
  busy_.splice(busy_.begin(), spare_, spare_.begin());
  return busy_.front() = {this, busy_.begin(), header, bytes_to_receive};
}

void Channel::track(Transfer& transfer, ucs_status_ptr_t request) {
  if (UCS_PTR_IS_PTR(request)) {
    worker_.note_unfinished_work();
  } else {
    finish(transfer, UCS_PTR_STATUS(request));
  }
}

void Channel::on_finished(void* request, ucs_status_t status, void* transfer) {
  Transfer& finished = *static_cast<Transfer*>(transfer);
  finished.channel->finish(finished, status);
  finished.channel->worker_.revisit(finished.channel->token_);
  ucp().request_free(request);
}

void Channel::finish(Transfer& transfer, ucs_status_t status) {
  spare_.splice(spare_.begin(), busy_, transfer.place);
  if (status != UCS_OK) close();
  if (!closed_ && transfer.bytes_to_receive > 0) {
    note_arrival(transfer.header.position, transfer.bytes_to_receive);
  }
}

void Channel::note_arrival(std::uint64_t position, std::size_t bytes) {
  if (position != arrived_) {
    early_.emplace(position, position + bytes);
    return;
  }
  std::uint64_t end = position + bytes;
  while (const auto next = early_.extract(end)) end = next.mapped();
  arrived_ = end;
  worker_.revisit(token_);
  wake_on_news();
}

bool Channel::fall_asleep(bool wants_room) {
  event_.clear();
  wants_room_ = wants_room;
  asleep_ = true;
  return !has_news();
}

bool Channel::has_news() const { return closed_ || has_arrivals() || (wants_room_ && has_room()); }

void Channel::wake_on_news() {
  if (!asleep_ || !has_news()) return;
  asleep_ = false;
  event_.raise();
}

void Channel::close() {
  closed_ = true;
  endpoint_ = nullptr;
  wire_up_.hang_up();
  wake_on_news();
}

void Channel::abandon() {
  asleep_ = false;
  abandoned_ = true;
  close();
}

}  // namespace closeranks::internal::ucx
