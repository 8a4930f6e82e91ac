#include "runtime/recording/trace_feed.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <exception>

#include "base/deadline.hpp"
#include "base/settings.hpp"
#include "base/socket/unix.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kTimeForTracerToRead{5};
constexpr std::size_t kLongestTraceBody = TraceRing::kBytes / 4;

}  // namespace

TraceFeed* TraceFeed::get() {
  auto& feed = per_process<TraceFeed>();
  std::call_once(feed.connected_, [&] { feed.connect(); });
  return feed.ring_ != nullptr ? &feed : nullptr;
}

void TraceFeed::connect() {
  const auto tracer = environment_value(kTracerVariable);
  if (!tracer) return;
  socket_ = dial(*tracer, SOCK_SEQPACKET).socket;
  if (!socket_) return;
  const Fd file = create_shared_memory("closeranks-trace", sizeof(TraceRing));
  memory_ = Mapping(file, sizeof(TraceRing));
  if (send_packet(socket_, std::as_bytes(std::span(&kTraceVersion, 1)), std::array{file.get()})) {
    ring_ = reinterpret_cast<TraceRing*>(memory_.data());
  }
}

void TraceFeed::write(TraceEvent event, ByteSpan body) {
  body = body.first(std::min(body.size(), kLongestTraceBody));
  const std::lock_guard lock(mutex_);
  if (!await_room(sizeof event + body.size())) return;
  event.time = Clock::now();
  event.body_bytes = body.size();
  const std::uint64_t position = ring_->written.load(std::memory_order_relaxed);
  ring_->put(position, std::as_bytes(std::span(&event, 1)));
  ring_->put(position + sizeof event, body);
  ring_->written.store(position + sizeof event + body.size(), std::memory_order_release);
}

bool TraceFeed::await_room(std::size_t bytes) {
  Deadline give_up;
  while (!ring_->abandoned.load()) {
    if (ring_->written.load() + bytes - ring_->read.load() <= TraceRing::kBytes) return true;
    if (!give_up) give_up = Deadline(kTimeForTracerToRead);
    pollfd hang_up{socket_.get(), POLLIN, 0};
    if (give_up.passed() || poll(&hang_up, 1, 1) > 0) ring_->abandoned = true;
  }
  return false;
}

TraceSpan::TraceSpan(TraceFeed& feed, GroupId group, const CallRecord& record)
    : feed_(&feed), exceptions_before_(std::uncaught_exceptions()) {
  feed.write({TraceEvent::Kind::wait, TraceEvent::span_at(this), group, record});
}

TraceSpan::TraceSpan(std::string_view name)
    : feed_(TraceFeed::get()), exceptions_before_(std::uncaught_exceptions()) {
  if (feed_ == nullptr) return;
  feed_->write({TraceEvent::Kind::phase, TraceEvent::span_at(this)},
               std::as_bytes(std::span(name)));
}

void TraceSpan::end() {
  TraceEvent event{TraceEvent::Kind::harmless_end, TraceEvent::span_at(this)};
  event.record.failed = std::uncaught_exceptions() > exceptions_before_;
  feed_->write(event);
}

}  // namespace closeranks::internal
