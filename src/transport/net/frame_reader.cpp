#include "transport/net/frame_reader.hpp"

#include <algorithm>
#include <array>

namespace closeranks::internal {
namespace {

using Kind = FrameHeader::Kind;
using Due = Receipt::Due;

// A small call's message fits, so it takes one read.
constexpr std::size_t kBufferBytes = 20 << 10;
constexpr std::size_t kPeekBytes = 1 << 10;
constexpr std::size_t kCopiedBytesPerReceipt = 64 << 10;

}  // namespace

bool FrameReader::read_offset(Stream& stream) {
  const auto room = std::as_writable_bytes(std::span(&offset_, 1)).subspan(offset_bytes_);
  const std::size_t got = stream.read(std::array{iovec{room.data(), room.size()}});
  offset_bytes_ += got;
  if (offset_bytes_ == sizeof offset_) recipient_.on_resume(offset_);
  return got != 0;
}

bool FrameReader::read_from(Stream& stream) {
  if (offset_bytes_ != sizeof offset_) return read_offset(stream);
  std::array<std::byte, kBufferBytes> buffer;
  std::span<std::byte> room = in_body() ? room_for_body() : std::span<std::byte>();
  if (room.empty()) {
    // A large frame is likely to be followed by another, whose body should not pass through here.
    const bool after_large = !in_body() && header_.length > buffer.size();
    const std::size_t got =
        stream.read(std::array{iovec{buffer.data(), after_large ? kPeekBytes : buffer.size()}});
    receipt_.bytes += got;
    consume({buffer.data(), got});
    return got != 0;
  }
  // The body goes straight to its place, and only the next header comes along.
  room = room.first(std::min(room.size(), body_left_));
  const std::size_t got = stream.read(
      std::array{iovec{room.data(), room.size()}, iovec{buffer.data(), sizeof header_}});
  if (got == 0) return false;
  receipt_.bytes += got;
  const std::size_t placed = std::min(got, room.size());
  if (header_.kind == Kind::bulk) flow_->filled(placed);
  count_body(placed);
  if (body_left_ == 0) end_frame();
  consume({buffer.data(), got - placed});
  return true;
}

// Heartbeats need no receipt, since their answers are one.
void FrameReader::count_body(std::size_t bytes) {
  body_left_ -= bytes;
  if (header_.kind != Kind::control) receipt_.due = std::max(receipt_.due, Due::at_next_tick);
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
      count_body(part.size());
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
  const bool receipt = header_.kind == Kind::receipt;
  if (header_.kind > Kind::receipt || header_.traffic_class > TrafficClass::control ||
      header_.length > (bulk ? kLongestBulkFrame : kLongestMessage) ||
      (receipt && header_.length != 0)) {
    throw ProtocolError("it sent a malformed frame");
  }
  recipient_.on_receipt(header_.receipt);
  if (receipt) return;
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
  if (header_.zero_copy()) {
    receipt_.due = Due::now;
  } else if ((receipt_.copies += sizeof header_ + header_.length) >= kCopiedBytesPerReceipt) {
    receipt_.due = std::max(receipt_.due, Due::at_next_write);
  }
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
