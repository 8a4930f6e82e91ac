#include "transport/net/frame_writer.hpp"

#include <algorithm>
#include <array>

#include "base/memory_reserve.hpp"

namespace closeranks::internal {
namespace {

// Bounds the time for which a link is locked, and lets it read in between.
constexpr std::size_t kBytesPerTurn = 1 << 20;

bool wants_to_write(const Flow& flow) {
  return !flow.outbox.empty() || flow.can_send_bulk() || flow.owes_grant();
}

iovec part_of(ByteSpan bytes) { return {const_cast<std::byte*>(bytes.data()), bytes.size()}; }

}  // namespace

void FrameWriter::offer(const std::shared_ptr<Flow>& flow) {
  if (wants_to_write(*flow) && !std::exchange(flow->in_line, true)) line_.push_back(flow);
}

bool FrameWriter::may_write(const Flow& flow) const {
  return end_ - acknowledged_ < kMostUnacknowledged || flow.traffic_class == TrafficClass::control;
}

bool FrameWriter::has_output() const {
  if (!resumed_ || !offset_left_.empty()) return !offset_left_.empty();
  return next_ != frames_.end() || receipt_.due >= Receipt::Due::at_next_write ||
         std::ranges::any_of(line_, [this](const auto& flow) { return may_write(*flow); });
}

bool FrameWriter::begin_frame() {
  line_.remove_if([](const auto& flow) { return !(flow->in_line = wants_to_write(*flow)); });
  const auto turn =
      std::ranges::find_if(line_, [this](const auto& flow) { return may_write(*flow); });
  if (turn == line_.end() && receipt_.due < Receipt::Due::at_next_write) return false;
  next_ = frames_.insert(frames_.end(), {{FrameHeader::Kind::receipt}, end_});
  if (turn != line_.end()) {
    line_.splice(line_.end(), line_, turn);
    fill(*next_, *turn);
  }
  next_->header.receipt = receipt_.take();
  end_ = next_->end();
  return true;
}

void FrameWriter::fill(Frame& frame, const std::shared_ptr<Flow>& flow) {
  auto kind = FrameHeader::Kind::bulk;
  if (!flow->outbox.empty()) {
    kind = flow->outbox.front().kind;
    frame.body = frame.copy = std::move(flow->outbox.front().body);
    flow->outbox.pop_front();
  } else if (flow->can_send_bulk()) {
    take_bulk(frame, flow);
  }
  flow->granted = flow->expected + kBulkWindow;
  frame.header = {kind, flow->traffic_class, static_cast<std::uint32_t>(frame.body.size()),
                  flow->group, flow->granted};
  if (kind != FrameHeader::Kind::bulk || !frame.body.empty()) flow->link_position = frame.end();
  frame.flow = flow;
}

void FrameWriter::take_bulk(Frame& frame, const std::shared_ptr<Flow>& flow) {
  Region& region = flow->sending.front();
  const std::size_t count =
      std::min({region.bytes(), flow->allowed - flow->framed,
                region.contiguous() ? kLongestBulkFrame : kLongestCopiedFrame});
  flow->framed += count;
  if (count > kLongestCopiedFrame) {
    frame.body = {region.at(0), count};
    frame.lent = true;
    frame.flow_position = flow->framed;
    ++flow->lent_frames;
  } else {
    frame.copy.resize(count);
    region.read(0, count, frame.copy.data());
    frame.body = frame.copy;
    if (flow->lent_frames == 0) flow->sent = flow->framed;
  }
  region = region.range(count, region.bytes() - count);
  if (region.bytes() == 0) flow->sending.pop_front();
}

/// True if the frame is all written.
bool FrameWriter::write_frame(Stream& stream) {
  const Frame& frame = *next_;
  const std::size_t left = frame.end() - written_;
  const std::size_t of_body = std::min<std::size_t>(left, frame.header.length);
  if (of_body > frame.body.size()) throw Error("there was no memory to keep a frame for replay");
  const ByteSpan header = std::as_bytes(std::span(&frame.header, 1));
  const std::size_t count = stream.write(
      std::array{part_of(header.last(left - of_body)), part_of(frame.body.last(of_body))});
  written_ += count;
  if (count != 0 && frame.flow) frame.flow->note_event();
  return count == left;
}

bool FrameWriter::write_to(Stream& stream) {
  if (!offset_left_.empty()) {
    offset_left_ = offset_left_.subspan(stream.write(std::array{part_of(offset_left_)}));
  }
  if (!resumed_ || !offset_left_.empty()) return false;
  const std::uint64_t before = written_;
  while (written_ - before < kBytesPerTurn && (next_ != frames_.end() || begin_frame()) &&
         write_frame(stream)) {
    ++next_;
  }
  return written_ != before;
}

void FrameWriter::restart() {
  resumed_ = false;
  offset_ = receipt_.take();
  offset_left_ = std::as_bytes(std::span(&offset_, 1));
}

void FrameWriter::replay_from(std::uint64_t position) {
  if (position < acknowledged_) throw ProtocolError("it asked for bytes that it had acknowledged");
  acknowledge(position);
  written_ = position;
  next_ = frames_.begin();
  resumed_ = true;
}

// A frame that is replayed has an old receipt.
void FrameWriter::acknowledge(std::uint64_t position) {
  if (position > written_) throw ProtocolError("it acknowledged bytes that were never sent");
  acknowledged_ = std::max(acknowledged_, position);
  drop_frames_before(acknowledged_);
}

void FrameWriter::drop_frames_before(std::uint64_t position) {
  for (; !frames_.empty() && frames_.front().end() <= position; frames_.pop_front()) {
    const Frame& frame = frames_.front();
    if (!frame.lent) continue;
    Flow& flow = *frame.flow;
    flow.sent = --flow.lent_frames == 0 ? flow.framed : frame.flow_position;
    flow.note_event();
  }
}

// The receiver may not know of the fault yet, so nothing but the true bytes may be replayed. If
// they cannot be kept, only a replay that needs them ends the link.
void FrameWriter::release_memory_of(Flow& flow) {
  for (auto frame = frames_.begin(); flow.lent_frames != 0 && frame != frames_.end(); ++frame) {
    if (!frame->lent || frame->flow.get() != &flow) continue;
    frame->lent = false;
    --flow.lent_frames;
    const ReserveScope reserve;
    try {
      append(frame->copy, frame->body);
    } catch (const std::bad_alloc&) {
      frame->copy.clear();
    }
    frame->body = frame->copy;
  }
}

void FrameWriter::finish(std::uint64_t position) {
  drop_frames_before(position);
  frames_.clear();
  next_ = frames_.end();
}

}  // namespace closeranks::internal
