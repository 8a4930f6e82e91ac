#include "transport/net/frame_reader.hpp"

#include <algorithm>
#include <array>

namespace closeranks::internal {
namespace {

using Kind = FrameHeader::Kind;

// A small call's message fits, so it takes one read.
constexpr std::size_t kBufferBytes = 20 << 10;
constexpr std::size_t kPeekBytes = 1 << 10;

}  // namespace

bool FrameReader::read_from(Stream& stream) {
  buffer_.resize(kBufferBytes);
  std::span<std::byte> room = in_body() ? room_for_body() : std::span<std::byte>();
  if (room.empty()) {
    // A large frame is likely to be followed by another, whose body should not pass through here.
    const bool after_large = !in_body() && header_.length > buffer_.size();
    const std::size_t got =
        stream.read(std::array{iovec{buffer_.data(), after_large ? kPeekBytes : buffer_.size()}});
    read_ += got;
    consume({buffer_.data(), got});
    return got != 0;
  }
  // The body goes straight to its place, and only the next header comes along.
  room = room.first(std::min(room.size(), body_left_));
  const std::size_t got = stream.read(
      std::array{iovec{room.data(), room.size()}, iovec{buffer_.data(), sizeof header_}});
  if (got == 0) return false;
  read_ += got;
  const std::size_t placed = std::min(got, room.size());
  if (header_.kind == Kind::bulk) flow_->filled(placed);
  body_left_ -= placed;
  if (body_left_ == 0) end_frame();
  consume({buffer_.data(), got - placed});
  return true;
}

std::span<std::byte> FrameReader::room_for_body() {
  if (header_.kind != Kind::bulk) return std::span(message_).last(body_left_);
  return flow_ ? flow_->next_room() : std::span<std::byte>();
}

void FrameReader::consume(ByteSpan bytes) {
  while (!bytes.empty()) {
    const std::size_t wanted = in_body() ? body_left_ : sizeof header_ - header_bytes_;
    const ByteSpan part = bytes.first(std::min(bytes.size(), wanted));
    bytes = bytes.subspan(part.size());
    if (in_body()) {
      if (header_.kind != Kind::bulk) copy_bytes(room_for_body().data(), part.data(), part.size());
      body_left_ -= part.size();
      if (header_.kind == Kind::bulk && flow_) flow_->accept(part);
    } else {
      std::memcpy(reinterpret_cast<std::byte*>(&header_) + header_bytes_, part.data(), part.size());
      header_bytes_ += part.size();
      if (!in_body()) return;
      begin_frame();
    }
    if (body_left_ == 0) end_frame();
  }
}

void FrameReader::begin_frame() {
  const bool bulk = header_.kind == Kind::bulk;
  if (header_.kind > Kind::control || header_.traffic_class > TrafficClass::control ||
      header_.length > (bulk ? kLongestBulkFrame : kLongestMessage)) {
    throw ProtocolError("it sent a malformed frame");
  }
  body_left_ = header_.length;
  if (!bulk) message_.resize(body_left_);
  flow_ = recipient_.flow_for(header_);
  if (bulk && flow_ && !flow_->abandoned &&
      flow_->received + flow_->early.size() + body_left_ > flow_->granted) {
    throw ProtocolError("it sent more than it was allowed");
  }
}

void FrameReader::end_frame() {
  header_bytes_ = 0;
  Bytes message = std::exchange(message_, {});
  const std::shared_ptr<Flow> flow = std::exchange(flow_, nullptr);
  if (header_.kind == Kind::control)
    recipient_.on_control(header_.group, std::move(message));
  else if (header_.kind == Kind::message && flow && !flow->abandoned) {
    flow->inbox.push_back(std::move(message));
    flow->note_event();
  }
}

}  // namespace closeranks::internal
