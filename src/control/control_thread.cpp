#include "control/control_thread.hpp"

#include <algorithm>

#include "base/service_thread.hpp"
#include "base/settings.hpp"
#include "control/fault_message.hpp"

namespace closeranks::internal {
namespace {

using News = Mailbox::Item::Kind;

enum class Content : std::uint8_t { membership, payload, fault };

constexpr std::chrono::microseconds kRetrySealing{200};
constexpr std::chrono::milliseconds kRetrySending{10};
constexpr std::size_t kEndsRemembered = 1024;

Bytes wrap(Content content, ByteSpan bytes) {
  Bytes message;
  put(message, content);
  append(message, bytes);
  return message;
}

}  // namespace

void ControlThread::start() {
  heartbeat_limit_ = read_settings().heartbeat_limit;
  self_ = Endpoint::get().address().process;
  protocol_.emplace(std::chrono::duration_cast<Clock::duration>(heartbeat_limit_));
  muted_ = false;
}

void ControlThread::stop() {
  Mailbox::get().take_all();
  protocol_.reset();
  groups_.clear();
  to_seal_.clear();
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
    GroupState& opened = open_group(id, participants, elastic);
    opened.client = client;
    if (const auto living = client.lock()) {
      if (const auto fault = announced(id)) living->take_fault(*fault);
      living->take_news(opened.recovery);
    }
    for (const ProcessId process : watched) protocol_->detector().watch(process, Clock::now());
  });
}

ControlThread::GroupState& ControlThread::open_group(GroupId group,
                                                     const Participants& participants,
                                                     bool elastic) {
  const auto [entry, added] = groups_.try_emplace(group, GroupState{participants, elastic});
  if (added) protocol_->open(group, participants, elastic);
  return entry->second;
}

void ControlThread::close(GroupId group) {
  post([this, group] {
    close_group(group);
    const auto next = groups_.find(group.next());
    if (next != groups_.end() && !next->second.client) close_group(group.next());
  });
}

void ControlThread::close_group(GroupId group) {
  protocol_->close(group);
  groups_.erase(group);
  to_seal_.erase(group);
  topics_.erase(group);
  Endpoint::get().refuse_segment(group);
  const std::lock_guard lock(mutex_);
  announced_.erase(group);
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
  if (const auto open = groups_.find(group); open != groups_.end() && open->second.client) {
    if (const auto client = open->second.client->lock()) client->take_fault(fault);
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

  seal_all();
  const MembershipProtocol::Progress progress = protocol_->advance(now);
  for (const auto& [process, message] : progress.outgoing) {
    unsent_[process].push_back(wrap(Content::membership, message));
  }
  if (muted_) unsent_.clear();
  // The messages go first, since the program may exit on the news.
  const bool all_sent = flush();
  pass_on(progress);
  if (!progress.news.empty()) return now;
  return std::min({progress.next, to_seal_.empty() ? kNever : now + kRetrySealing,
                   all_sent ? kNever : now + kRetrySending});
}

void ControlThread::take(const Mailbox::Item& item, TimePoint now) {
  if (item.kind == News::linked) return protocol_->detector().watch(item.process, now);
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
  kind == News::died ? detector.learn_of_death(process, now) : detector.lose_touch(process);
  if (ended_.emplace(process, kind).second) order_of_ends_.push_back(process);
  if (order_of_ends_.size() > kEndsRemembered) {
    protocol_->forget(order_of_ends_.front());
    ended_.erase(order_of_ends_.front());
    order_of_ends_.pop_front();
  }
  const std::lock_guard lock(mutex_);
  routes_.erase(process);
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
  GroupState& current = groups_.at(group);
  const Participants& participants = current.participants;
  if (recovery.agreement_started && !current.recovery.agreement_started) to_seal_.insert(group);
  current.recovery = recovery;
  for (const ProcessId process : participants.processes) {
    const auto route = route_to(process);
    // Another rank may have told of a death that no link of this one will show.
    if (route && protocol_->detector().dead(process)) route->peer_liveness->silent = true;
    if (route && route->peer && route->peer->dead()) take_end(process, News::died, Clock::now());
  }
  if (recovery.successor && !recovery.evicted) {
    Participants next{};
    for (const int rank : recovery.successor->members) {
      if (rank == participants.rank) next.rank = next.size();
      next.processes.push_back(participants.processes[rank]);
      next.ids.push_back(participants.ids[rank]);
    }
    open_group(group.next(), next, current.elastic);
  }
  if (const auto client = current.client ? current.client->lock() : nullptr) {
    client->take_news(recovery);
  }
}

void ControlThread::seal_all() {
  std::erase_if(to_seal_, [this](GroupId group) {
    const auto& known = groups_.at(group).client;
    const auto client = known ? known->lock() : nullptr;
    // A client that has gone is about to close the group.
    if (known && !client) return true;
    const std::optional<std::uint64_t> prepared = client ? client->try_seal() : 0;
    if (prepared) protocol_->seal(group, prepared);
    return prepared.has_value();
  });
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
