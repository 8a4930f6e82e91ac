#include "transport/net/link.hpp"

#include <sys/epoll.h>

#include <algorithm>

#include "base/memory_reserve.hpp"
#include "base/system.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

// The control thread's messages travel as the control frames of this group.
constexpr GroupId kWholeProcess{0, 0};
constexpr std::size_t kOnePacket = 1280;

}  // namespace

std::string Link::trouble() const {
  const std::lock_guard lock(mutex_);
  return trouble_;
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
    if (const auto flow = find_flow(group, traffic_class)) flow->abandon();
  }
}

void Link::forget(GroupId group) {
  const std::lock_guard lock(mutex_);
  flows_.erase(flows_.lower_bound({group, TrafficClass::collectives}),
               flows_.upper_bound({group, TrafficClass::control}));
}

bool Link::acknowledged() {
  const std::lock_guard lock(mutex_);
  move_bytes(true);
  return !stream_ || receipt_ == writer_.bytes_written() || stream_->unacknowledged() == 0;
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
  if (stream_) watch();
}

void Link::attach(std::unique_ptr<Stream> stream, std::string description) {
  const std::lock_guard lock(mutex_);
  description_ = std::move(description);
  stream_ = std::move(stream);
  trouble_.clear();
  if (state_.exchange(State::open) == State::unused) {
    services_.mailbox.drop({Mailbox::Item::Kind::linked, process_});
  }
  set_events(0, EPOLL_CTL_ADD);
  move_bytes(true);
  if (has_armed_flows_) watch();
  wake_callers();
}

void Link::set_trouble(std::string trouble) {
  const std::lock_guard lock(mutex_);
  trouble_ = std::move(trouble);
}

void Link::give_up() {
  const std::lock_guard lock(mutex_);
  end();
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
  const bool attended = alerted ? attended_ : std::exchange(attended_, false);
  if (alerted || (!attended && watched_events_ == 0)) move_bytes(true);
  if (!attended || has_sleepers()) watch();
}

void Link::attend() {
  attended_ = true;
  if (watched_events_ != 0 && !has_sleepers()) set_events(0, EPOLL_CTL_MOD);
}

void Link::watch() {
  // Beyond a few rounds the next tick takes over, so that one busy link cannot hold the thread.
  for (int round = 0; stream_ && round < 16; ++round) {
    const std::uint32_t events = stream_->prepare_to_sleep(!writer_.idle());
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

void Link::move_bytes(bool read_too) {
  if (!stream_) return;
  // Callers need this link's lock, so no thread may wait for memory here.
  const ReserveScope reserve;
  bool moved = false;
  try {
    moved = writer_.write_to(*stream_, reader_.bytes_read());
    if (read_too && reader_.read_from(*stream_)) {
      moved = true;
    } else if (stream_->ended()) {
      end();
    }
  } catch (const std::exception& error) {
    failed_here_ = dynamic_cast<const ProtocolError*>(&error) == nullptr;
    trouble_ = describe(error);
    end();
  }
  if (moved) wake_callers();
}

void Link::end() {
  if (stream_) {
    safe_until_ = writer_.bytes_written() - stream_->unsent();
    set_events(0, EPOLL_CTL_DEL);
    stream_.reset();
    reader_.free_memory();
    writer_.free_memory();
  }
  if (state_.exchange(State::ended) != State::ended) services_.notify_network(process_);
  services_.doorbell.ring(kAllSleepers);
}

void Link::wake_callers() {
  if (std::exchange(callers_asleep_, false)) services_.doorbell.ring(kCallers);
}

bool Link::all_written(const Flow& flow) const {
  return flow.outbox.empty() && flow.sending.empty() && !writer_.busy_with(flow);
}

bool Link::delivered(const Flow& flow) {
  if (!all_written(flow)) return false;
  if (flow.link_position > safe_until_ && stream_) {
    // Asking the kernel costs a tenth of a small call, and one packet on an idle path leaves at
    // once.
    const bool went_at_once = receipt_ >= writer_.earlier_frames_end() &&
                              writer_.bytes_written() - receipt_ <= kOnePacket &&
                              stream_->sends_at_once();
    safe_until_ = writer_.bytes_written() - (went_at_once ? 0 : stream_->unsent());
  }
  return flow.link_position <= safe_until_;
}

std::shared_ptr<Flow> Link::find_flow(GroupId group, TrafficClass traffic_class) {
  if (const auto found = flows_.find({group, traffic_class}); found != flows_.end())
    return found->second;
  if (!services_.groups.box(group)) return nullptr;
  return flows_[{group, traffic_class}] = std::make_shared<Flow>(group, traffic_class);
}

std::shared_ptr<Flow> Link::flow_for(const FrameHeader& header) {
  receipt_ = header.receipt;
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
