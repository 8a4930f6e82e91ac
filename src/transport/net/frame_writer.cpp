#include "transport/net/frame_writer.hpp"

#include <algorithm>
#include <array>

namespace closeranks::internal {
namespace {

constexpr std::size_t kLongestPackedFrame = 64 << 10;
// Bounds the time for which a link is locked, and lets it read in between.
constexpr std::size_t kBytesPerTurn = 1 << 20;

bool has_output(const Flow& flow) {
  return !flow.outbox.empty() || flow.can_send_bulk() || flow.owes_grant();
}

iovec part_of(ByteSpan bytes) { return {const_cast<std::byte*>(bytes.data()), bytes.size()}; }

}  // namespace

void FrameWriter::offer(const std::shared_ptr<Flow>& flow) {
  if (has_output(*flow) && !std::exchange(flow->in_line, true)) line_.push_back(flow);
}

bool FrameWriter::begin_frame(std::uint64_t receipt) {
  line_.remove_if([](const auto& flow) { return !(flow->in_line = has_output(*flow)); });
  if (line_.empty()) return false;
  current_ = line_.front();
  earlier_frames_end_ = written_;
  line_.splice(line_.end(), line_, line_.begin());
  Flow& flow = *current_;
  header_.kind = FrameHeader::Kind::bulk;
  body_left_ = {};
  if (!flow.outbox.empty()) {
    header_.kind = flow.outbox.front().kind;
    body_left_ = owned_body_ = std::move(flow.outbox.front().body);
    flow.outbox.pop_front();
  } else if (flow.can_send_bulk()) {
    take_bulk(flow);
  }
  flow.granted = flow.expected + kBulkWindow;
  header_ = {header_.kind, flow.traffic_class, static_cast<std::uint32_t>(body_left_.size()),
             flow.group,   flow.granted,       receipt};
  header_left_ = std::as_bytes(std::span(&header_, 1));
  return true;
}

void FrameWriter::take_bulk(Flow& flow) {
  Region& region = flow.sending.front();
  const std::size_t count =
      std::min({region.bytes(), flow.allowed - flow.framed,
                region.contiguous() ? kLongestBulkFrame : kLongestPackedFrame});
  if (region.contiguous()) {
    body_left_ = {region.at(0), count};
  } else {
    owned_body_.resize(count);
    region.read(0, count, owned_body_.data());
    body_left_ = owned_body_;
  }
  flow.framed += count;
  region = region.range(count, region.bytes() - count);
  if (region.bytes() == 0) flow.sending.pop_front();
}

bool FrameWriter::write_to(Stream& stream, std::uint64_t receipt) {
  const std::uint64_t before = written_;
  while (written_ - before < kBytesPerTurn && (current_ || begin_frame(receipt))) {
    const std::size_t count = stream.write(std::array{part_of(header_left_), part_of(body_left_)});
    const std::size_t of_header = std::min(count, header_left_.size());
    header_left_ = header_left_.subspan(of_header);
    body_left_ = body_left_.subspan(count - of_header);
    written_ += count;
    if (count != 0) current_->note_event();
    if (!header_left_.empty() || !body_left_.empty()) break;
    current_->sent = current_->framed;
    current_->link_position = written_;
    current_.reset();
  }
  return written_ != before;
}

void FrameWriter::release_memory_of(const Flow& flow) {
  if (!busy_with(flow)) return;
  Bytes rest;
  append(rest, body_left_);
  body_left_ = owned_body_ = std::move(rest);
}

}  // namespace closeranks::internal
