#include "transport/net/link.hpp"

#include <sys/epoll.h>

#include <algorithm>

#include "base/memory_reserve.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

// The control thread's messages travel as the control frames of this group.
constexpr GroupId kWholeProcess{0, 0};
constexpr std::size_t kOnePacket = 1280;

}  // namespace

std::string Link::trouble() const {
  const std::lock_guard lock(mutex_);
  if (failure_.empty() || trouble_.empty()) return failure_ + trouble_;
  return concat(failure_, "; ", trouble_);
}

std::string Link::description() const {
  const std::lock_guard lock(mutex_);
  return description_;
}

void Link::want() {
  State unused = State::unused;
  if (state() == unused && state_.compare_exchange_strong(unused, State::dialling)) {
    services_.mailbox.drop({Mailbox::Item::Kind::linked, process_});
    services_.notify_network(process_);
  }
}

void Link::pump() {
  const std::lock_guard lock(mutex_);
  move_bytes(true);
}

void Link::discard(GroupId group) {
  const std::lock_guard lock(mutex_);
  if (state() == State::unused) return;
  for (const TrafficClass traffic_class : {TrafficClass::collectives, TrafficClass::transfers}) {
    if (const auto flow = find_flow(group, traffic_class)) abandon(*flow);
  }
}

void Link::abandon(Flow& flow) {
  writer_.release_memory_of(flow);
  flow.abandon();
}

void Link::forget(GroupId group) {
  const std::lock_guard lock(mutex_);
  flows_.erase(flows_.lower_bound({group, TrafficClass::collectives}),
               flows_.upper_bound({group, TrafficClass::control}));
}

bool Link::acknowledged() {
  const std::lock_guard lock(mutex_);
  move_bytes(true);
  if (state() != State::open || end_likely_.load()) return true;
  return writer_.idle() && (writer_.acknowledged() == writer_.written() ||
                            (stream_ && stream_->unacknowledged() == 0));
}

void Link::send_control_message(Bytes message) {
  want();
  const std::lock_guard lock(mutex_);
  if (state() == State::ended) return;
  const std::shared_ptr<Flow> flow = find_flow(kWholeProcess, TrafficClass::control);
  flow->outbox.push_back({FrameHeader::Kind::control, std::move(message)});
  writer_.offer(flow);
  move_bytes(false);
  // The answer must not wait for a tick to show that the last waiter has gone.
  attended_ = false;
  watch();
}

void Link::note_overdue() {
  ConnectionState up = ConnectionState::up;
  if (connection_.compare_exchange_strong(up, ConnectionState::overdue)) {
    services_.notify_network(process_);
  }
}

void Link::attach(std::unique_ptr<Stream> stream, std::string description) {
  const std::lock_guard lock(mutex_);
  drain();
  if (state() == State::ended) return;
  description_ = std::move(description);
  stream_ = std::move(stream);
  failure_.clear();
  trouble_.clear();
  reader_.restart();
  writer_.restart();
  connection_ = ConnectionState::up;
  if (state_.exchange(State::open) == State::unused) {
    services_.mailbox.drop({Mailbox::Item::Kind::linked, process_});
  }
  set_events(0, EPOLL_CTL_ADD);
  move_bytes(true);
  if (!attended_ || has_sleepers()) watch();
  wake_callers();
}

void Link::set_trouble(std::string trouble, bool unreachable) {
  const std::lock_guard lock(mutex_);
  if (connection() != ConnectionState::up && state() != State::ended) trouble_ = std::move(trouble);
  if (!unreachable_.exchange(unreachable) && unreachable) services_.doorbell.ring(kCallers);
}

void Link::end(bool died) {
  const std::lock_guard lock(mutex_);
  drain();
  if (state() == State::ended) return;
  died_ = died;
  end_locked();
}

// While waiters poll, the descriptor is not watched: each packet would wake this thread too.
void Link::service(bool alerted) {
  const std::lock_guard lock(mutex_);
  if (alerted) {
    watched_events_ = 0;
  } else if (has_armed_flows_) {
    has_armed_flows_ =
        std::ranges::any_of(flows_, [](const auto& each) { return each.second->armed != nullptr; });
  }
  if (!alerted) note_arrivals();
  const bool attended = alerted ? attended_ : std::exchange(attended_, false);
  if (alerted || (!attended && watched_events_ == 0)) move_bytes(true);
  if (!attended || has_sleepers()) watch();
}

// A sender whose pings are queued behind its data hears nothing but these receipts.
void Link::note_arrivals() {
  Receipt& receipt = reader_.receipt();
  if (std::exchange(read_by_last_tick_, receipt.bytes) == receipt.bytes) return;
  heard_at_ = Clock::now();
  ConnectionState overdue = ConnectionState::overdue;
  if (connection_.compare_exchange_strong(overdue, ConnectionState::up)) trouble_.clear();
  if (receipt.due == Receipt::Due::never) return;
  receipt.due = Receipt::Due::now;
  move_bytes(false);
}

void Link::attend() {
  attended_ = true;
  if (watched_events_ != 0 && !has_sleepers()) set_events(0, EPOLL_CTL_MOD);
}

void Link::watch() {
  // Beyond a few rounds the next tick takes over, so that one busy link cannot hold the thread.
  if (!stream_) return;
  for (int round = 0; stream_ && round < 16; ++round) {
    const std::uint32_t events = stream_->prepare_to_sleep(writer_.has_output());
    if (events != 0 && events != watched_events_) set_events(events, EPOLL_CTL_MOD);
    if (events != 0) return;
    move_bytes(true);
  }
  wake_callers();
}

void Link::set_events(std::uint32_t events, int operation) {
  epoll_event event{events | EPOLLONESHOT, {}};
  event.data.u64 = process_;
  epoll_ctl(services_.epoll, operation, stream_->descriptor(), &event);
  watched_events_ = events;
}

/// False if nothing was read.
bool Link::move_bytes(bool read_too) {
  if (!stream_) return false;
  // Callers need this link's lock, so no thread may wait for memory here.
  const ReserveScope reserve;
  bool wrote = false;
  bool read = false;
  try {
    wrote = writer_.write_to(*stream_);
    read = read_too && reader_.read_from(*stream_);
    if (!read && stream_->ended()) {
      const std::string cause = stream_->failure();
      failure_ = cause.empty() ? "the connection was closed" : "the connection broke: " + cause;
      disconnect();
      services_.notify_network(process_);
    }
  } catch (const std::exception& error) {
    failed_here_ = dynamic_cast<const ProtocolError*>(&error) == nullptr;
    failure_ = describe(error);
    end_locked();
  }
  if (wrote || read) wake_callers();
  return read;
}

// A peer that has exited cannot replay what is left in the socket. A live one may never stop.
void Link::drain() {
  constexpr int kMostReads = 4096;
  for (int reads = 0; reads < kMostReads && move_bytes(true); ++reads) {
  }
  disconnect();
}

void Link::disconnect() {
  if (!stream_) return;
  note_safe_bytes();
  set_events(0, EPOLL_CTL_DEL);
  stream_.reset();
  connection_ = ConnectionState::down;
}

// A peer that has finished its call and exited may never have got its receipt through.
void Link::end_locked() {
  disconnect();
  reader_.free_memory();
  writer_.finish(safe_until_);
  if (state_.exchange(State::ended) != State::ended) services_.notify_network(process_);
  services_.doorbell.ring(kAllSleepers);
}

void Link::note_safe_bytes() {
  const std::uint64_t written = writer_.written();
  if (writer_.resumed())
    safe_until_ = written - std::min<std::uint64_t>(written, stream_->unsent());
}

void Link::wake_callers() {
  if (std::exchange(callers_asleep_, false)) services_.doorbell.ring(kCallers);
}

bool Link::all_written(const Flow& flow) const {
  return flow.outbox.empty() && flow.sending.empty() && flow.lent_frames == 0 &&
         flow.link_position <= writer_.written();
}

bool Link::delivered(const Flow& flow) {
  if (!all_written(flow)) return false;
  safe_until_ = std::max(safe_until_, writer_.acknowledged());
  if (flow.link_position > safe_until_ && stream_) {
    // Asking the kernel costs a tenth of a small call, and one packet on an idle path leaves at
    // once.
    const bool went_at_once = writer_.acknowledged() >= writer_.earlier_frames_end() &&
                              writer_.written() - writer_.acknowledged() <= kOnePacket &&
                              writer_.resumed() && stream_->sends_at_once();
    if (went_at_once) {
      safe_until_ = writer_.written();
    } else {
      note_safe_bytes();
    }
  }
  return flow.link_position <= safe_until_;
}

std::shared_ptr<Flow> Link::find_flow(GroupId group, TrafficClass traffic_class) {
  if (const auto found = flows_.find({group, traffic_class}); found != flows_.end())
    return found->second;
  if (!services_.groups.box(group)) return nullptr;
  return flows_[{group, traffic_class}] = std::make_shared<Flow>(group, traffic_class);
}

void Link::on_resume(std::uint64_t position) {
  writer_.replay_from(position);
  safe_until_ = position;
}

std::shared_ptr<Flow> Link::flow_for(const FrameHeader& header) {
  auto flow = find_flow(header.group, header.traffic_class);
  if (flow && header.grant > flow->allowed) {
    flow->allowed = header.grant;
    writer_.offer(flow);
  }
  return flow;
}

void Link::on_control(GroupId group, Bytes text) {
  if (group == kWholeProcess) {
    return services_.mailbox.drop({Mailbox::Item::Kind::message, process_, std::move(text)});
  }
  if (services_.groups.drop(group, {process_, std::move(text)}))
    services_.doorbell.ring(kAllSleepers, group);
}

}  // namespace closeranks::internal
