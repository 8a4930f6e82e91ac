#include "control/control_thread.hpp"

#include <algorithm>
#include <array>

#include "base/service_thread.hpp"
#include "base/settings.hpp"
#include "control/fault_message.hpp"

namespace closeranks::internal {
namespace {

using News = Mailbox::Item::Kind;

enum class Content : std::uint8_t { membership, payload, fault, dial_request, death };

constexpr std::chrono::microseconds kRetrySealing{200};
constexpr std::chrono::milliseconds kRetrySending{10};
constexpr std::size_t kEndsRemembered = 1024;

Bytes wrap(Content content, ByteSpan bytes) {
  Bytes message;
  put(message, content);
  append(message, bytes);
  return message;
}

Bytes about(Content content, ProcessId process, std::uint64_t number) {
  const std::array words{process, number};
  return wrap(content, std::as_bytes(std::span(words)));
}

}  // namespace

void ControlThread::start() {
  heartbeat_limit_ = read_settings().heartbeat_limit;
  self_ = Endpoint::get().address().process;
  protocol_.emplace(std::chrono::duration_cast<Clock::duration>(heartbeat_limit_));
  groups_.emplace(*protocol_);
  muted_ = false;
}

void ControlThread::stop() {
  Mailbox::get().take_all();
  groups_.reset();
  protocol_.reset();
  dial_requests_.clear();
  topics_.clear();
  unsent_.clear();
  ended_.clear();
  order_of_ends_.clear();
  const std::lock_guard lock(mutex_);
  tasks_.clear();
  routes_.clear();
  announced_.clear();
}

bool ControlThread::has_tasks() {
  const std::lock_guard lock(mutex_);
  return !tasks_.empty();
}

void ControlThread::post(std::function<void()> task) {
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  Mailbox::get().doorbell().ring(kCallers);
}

void ControlThread::post_to_protocol(std::function<void(MembershipProtocol&)> task) {
  post([this, task = std::move(task)] { task(*protocol_); });
}

std::shared_ptr<PeerLiveness> ControlThread::introduce(ProcessId process,
                                                       std::shared_ptr<Peer> peer,
                                                       std::shared_ptr<Link> link) {
  std::unique_lock lock(mutex_);
  if (const auto known = routes_.find(process); known != routes_.end())
    return known->second.peer_liveness;
  auto peer_liveness = std::make_shared<PeerLiveness>(process);
  routes_[process] = {peer_liveness, std::move(peer), std::move(link)};
  lock.unlock();
  post([this, process] {
    if (const auto end = ended_.find(process); end != ended_.end()) {
      take_end(process, end->second, Clock::now());
    }
  });
  return peer_liveness;
}

std::optional<ControlThread::PeerRoute> ControlThread::route_to(ProcessId process) {
  const std::lock_guard lock(mutex_);
  const auto found = routes_.find(process);
  return found == routes_.end() ? std::nullopt : std::optional(found->second);
}

void ControlThread::watch(ProcessId process) {
  post_to_protocol([process](MembershipProtocol& protocol) {
    protocol.detector().watch(process, Clock::now());
  });
}

void ControlThread::open(const Group& group, const std::weak_ptr<Client>& client) {
  Participants participants{{}, group.members, group.rank};
  std::vector<ProcessId> watched;
  for (int rank = 0; rank < group.size(); ++rank) {
    const ProcessId process = participants.processes.emplace_back(group.liveness[rank]->process);
    const auto& link = group.links[rank];
    if (rank != group.rank && (group.elastic || !link || link->state() != Link::State::unused)) {
      watched.push_back(process);
    }
  }
  post([=, this, id = group.id, elastic = group.elastic] {
    const auto living = client.lock();
    if (const auto fault = announced(id); fault && living) living->take_fault(*fault);
    groups_->open(id, participants, elastic, client);
    for (const ProcessId process : watched) protocol_->detector().watch(process, Clock::now());
  });
}

void ControlThread::close(GroupId group) {
  post([this, group] {
    for (const GroupId closed : groups_->close(group)) {
      topics_.erase(closed);
      Endpoint::get().refuse_segment(closed);
      const std::lock_guard lock(mutex_);
      announced_.erase(closed);
    }
  });
}

void ControlThread::subscribe(GroupId topic, std::weak_ptr<OobHandler> handler) {
  post([this, topic, handler = std::move(handler)] {
    topics_[topic].subscribed = true;
    topics_[topic].handler = handler;
    deliver(topics_[topic]);
  });
}

void ControlThread::send(std::vector<ProcessId> receivers, GroupId topic, ByteSpan payload) {
  Bytes message = wrap(Content::payload, std::as_bytes(std::span(&topic, 1)));
  append(message, payload);
  post_control_message(std::move(receivers), std::move(message));
}

void ControlThread::announce(const Group& group, const Fault& fault) {
  Bytes message = wrap(Content::fault, std::as_bytes(std::span(&group.id, 1)));
  append(message, encode_fault(fault));
  post_control_message(group.processes(), std::move(message));
}

std::optional<Fault> ControlThread::announced(GroupId group) {
  const std::lock_guard lock(mutex_);
  const auto found = announced_.find(group);
  return found == announced_.end() ? std::nullopt : std::optional(found->second);
}

void ControlThread::take_announcement(GroupId group, const Fault& fault) {
  if (const auto client = groups_->client_of(group)) {
    if (*client) static_cast<Client&>(**client).take_fault(fault);
  } else if (!protocol_->has_closed(group)) {
    const std::lock_guard lock(mutex_);
    announced_.emplace(group, fault);
    Endpoint::get().doorbell().ring(kCallers);
  }
}

void ControlThread::post_control_message(std::vector<ProcessId> receivers, Bytes message) {
  post([this, receivers = std::move(receivers), message = std::move(message)] {
    for (const ProcessId process : receivers) {
      if (process != self_) unsent_[process].push_back(message);
    }
  });
}

void ControlThread::run(const std::function<bool(bool)>& may_end) {
  Doorbell& doorbell = Mailbox::get().doorbell();
  while (true) {
    const std::uint32_t ticket = doorbell.ticket();
    TimePoint next = Clock::now() + kRetrySending;
    try {
      next = run_once();
    } catch (const std::exception& error) {
      // The protocol survives a process that falls silent, but not one that loses some messages.
      if (!std::exchange(muted_, true)) print_thread_failure("cr-control", error);
    }
    if (may_end(!protocol_->idle())) return;
    if (next > Clock::now()) doorbell.sleep(ticket, kCallers, next);
  }
}

TimePoint ControlThread::run_once() {
  std::unique_lock lock(mutex_);
  const auto tasks = std::exchange(tasks_, {});
  lock.unlock();
  for (const auto& task : tasks) task();
  const std::vector<Mailbox::Item> items = Mailbox::get().take_all();
  const TimePoint now = Clock::now();
  for (const Mailbox::Item& item : items) take(item, now);

  hear_links(now);
  groups_->seal_all();
  const MembershipProtocol::Progress progress = protocol_->advance(now);
  for (const auto& [process, message] : progress.outgoing) {
    unsent_[process].push_back(wrap(Content::membership, message));
  }
  if (muted_) unsent_.clear();
  // The messages go first, since the program may exit on the news. A neighbour that finds no
  // backlog after this process's death knows that it has missed no `suspect`. Heartbeats are no
  // backlog, or a pause that began while one was being sent would cost the survivors their quorum.
  backlog_ |= progress.has_agreement_messages;
  Endpoint::get().set_backlog(muted_ || backlog_);
  const bool all_sent = flush();
  backlog_ &= !unsent_.empty();
  Endpoint::get().set_backlog(muted_ || backlog_);
  pass_on(progress);
  if (!progress.news.empty()) return now;
  return std::min({progress.next, groups_->sealing() ? now + kRetrySealing : kNever,
                   all_sent ? kNever : now + kRetrySending});
}

void ControlThread::take(const Mailbox::Item& item, TimePoint now) {
  if (item.kind == News::linked) return protocol_->detector().watch(item.process, now);
  if (item.kind == News::undialled) return request_dial(item.process, now);
  if (item.kind != News::message) return take_end(item.process, item.kind, now);
  try {
    on_control_message(item.process, item.message, now);
  } catch (const Error&) {
    take_end(item.process, News::lost_touch, now);
  }
}

void ControlThread::on_control_message(ProcessId sender, ByteSpan message, TimePoint now) {
  Reader reader(message);
  const auto content = reader.get<Content>();
  if (content == Content::dial_request || content == Content::death) {
    const auto [process, number] = reader.get<std::array<std::uint64_t, 2>>();
    return content == Content::death ? take_word_of_death(process, number)
                                     : take_dial_request(process, number, now);
  }
  if (content == Content::fault) {
    const auto group = reader.get<GroupId>();
    return take_announcement(group, decode_fault(reader.rest()));
  }
  if (content == Content::payload) {
    const auto name = reader.get<GroupId>();
    if (protocol_->has_closed(name)) return;
    Topic& topic = topics_[name];
    append(topic.waiting.emplace_back(sender, Bytes()).second, reader.rest());
    return deliver(topic);
  }
  protocol_->receive(sender, reader.rest(), now);
  const auto route = route_to(sender);
  if (!route) return;
  route->peer_liveness->heard_at = now;
  if (protocol_->detector().has_answered(sender) &&
      !route->peer_liveness->has_answered.exchange(true)) {
    Endpoint::get().doorbell().ring(kCallers);
  }
}

void ControlThread::take_end(ProcessId process, News kind, TimePoint now) {
  FailureDetector& detector = protocol_->detector();
  if (kind == News::lost_touch) {
    detector.lose_touch(process);
  } else {
    kind == News::died ? detector.learn_of_death(process, now)
                       : detector.learn_of_last_message(process, now);
    const auto request = dial_requests_.find(process);
    if (request != dial_requests_.end()) take_word_of_death(process, request->second.number);
  }
  if (ended_.emplace(process, kind).second) order_of_ends_.push_back(process);
  if (order_of_ends_.size() > kEndsRemembered) {
    protocol_->forget(order_of_ends_.front());
    ended_.erase(order_of_ends_.front());
    dial_requests_.erase(order_of_ends_.front());
    order_of_ends_.pop_front();
  }
  const std::lock_guard lock(mutex_);
  routes_.erase(process);
}

// Pings and their answers may be queued behind data that is still moving.
void ControlThread::hear_links(TimePoint now) {
  if (now - links_heard_at_ < heartbeat_limit_ / 20) return;
  links_heard_at_ = now;
  const std::lock_guard lock(mutex_);
  for (const auto& [process, route] : routes_) {
    if (route.link) protocol_->detector().hear(process, route.link->heard_at());
  }
}

void ControlThread::request_dial(ProcessId process, TimePoint now) {
  constexpr std::chrono::milliseconds kBetweenRequests{300};
  const DialRequest& latest = dial_requests_[process];
  if (now >= latest.seen_at + kBetweenRequests) take_dial_request(process, latest.number + 1, now);
}

// Some process cannot dial `process`. If `process` lives, it may be behind a firewall or NAT that
// lets it dial out, and else those who had a connection to it know of its death.
void ControlThread::take_dial_request(ProcessId process, std::uint64_t number, TimePoint now) {
  DialRequest& latest = dial_requests_[process];
  if (number <= latest.number) return;
  latest.number = number;
  latest.seen_at = now;
  if (protocol_->detector().dead(process)) return take_word_of_death(process, number);
  if (process != self_) return flood(about(Content::dial_request, process, number));
  std::unique_lock lock(mutex_);
  const auto routes = routes_;
  lock.unlock();
  for (const auto& [other, route] : routes) {
    if (route.link) route.link->want();
  }
}

// A link that is open has yet to deliver the last bytes, and finds out for itself.
void ControlThread::take_word_of_death(ProcessId process, std::uint64_t number) {
  DialRequest& latest = dial_requests_[process];
  if (number <= latest.answered) return;
  latest.answered = number;
  flood(about(Content::death, process, number));
  const auto route = route_to(process);
  if (route && route->link && route->link->state() < Link::State::open) route->link->end(true);
}

void ControlThread::flood(const Bytes& message) {
  const std::lock_guard lock(mutex_);
  for (const auto& [process, route] : routes_) {
    if (route.link ? route.link->state() == Link::State::open : process != self_) {
      unsent_[process].push_back(message);
    }
  }
}

void ControlThread::deliver(Topic& topic) {
  if (!topic.subscribed) return;
  const auto handler = topic.handler.lock();
  for (const auto& [sender, payload] : std::exchange(topic.waiting, {})) {
    try {
      if (handler) handler->on_oob_message(sender, payload);
    } catch (const Error&) {
      take_end(sender, News::lost_touch, Clock::now());
    }
  }
}

void ControlThread::pass_on(const MembershipProtocol::Progress& progress) {
  for (const ProcessId process : progress.overdue) {
    if (const auto route = route_to(process); route && route->link) route->link->note_overdue();
  }
  for (const ProcessId process : progress.silence_changed) {
    if (const auto route = route_to(process))
      route->peer_liveness->silent = protocol_->detector().silent(process);
  }
  for (const ProcessId process : progress.unneeded) {
    if (const auto route = route_to(process)) route->peer_liveness->has_answered = false;
  }
  for (const auto& [group, recovery] : progress.news) take_news(group, recovery);
  if (!progress.news.empty() || !progress.silence_changed.empty()) {
    Endpoint::get().doorbell().ring(kAllSleepers);
  }
}

void ControlThread::take_news(GroupId group, const RecoveryState& recovery) {
  const FailureDetector& detector = protocol_->detector();
  const TimePoint now = Clock::now();
  for (const ProcessId process : groups_->participants_of(group).processes) {
    const auto route = route_to(process);
    // Another rank may have told of a death that no link of this one will show.
    if (route && detector.dead(process)) route->peer_liveness->silent = true;
    // Without a lease, only the Mailbox's later news can make this rank a witness.
    if (route && route->peer && route->peer->dead() && detector.holds_lease(process, now)) {
      take_end(process, News::died, now);
    }
  }
  groups_->take_news(group, recovery);
}

/// False if a peer had no room. Messages to a process that is not yet introduced just wait.
bool ControlThread::flush() {
  bool all = true;
  for (auto entry = unsent_.begin(); entry != unsent_.end();) {
    auto& [process, messages] = *entry;
    const auto route = route_to(process);
    for (; route && !messages.empty(); messages.pop_front()) {
      Bytes& message = messages.front();
      if (!route->peer) {
        route->link->send_control_message(std::move(message));
        continue;
      }
      const ByteSpan rest = Endpoint::send_control_message(*route->peer, message);
      if (rest.empty()) continue;
      message.erase(message.begin(), message.end() - std::ssize(rest));
      all = false;
      break;
    }
    entry = messages.empty() || ended_.contains(process) ? unsent_.erase(entry) : std::next(entry);
  }
  return all;
}

}  // namespace closeranks::internal
