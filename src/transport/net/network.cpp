#include "transport/net/network.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <thread>

#include "base/descriptor_limit.hpp"
#include "base/system.hpp"
#include "platform/network/listening.hpp"
#include "transport/shm/endpoint.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::milliseconds kTick{20};
constexpr std::chrono::seconds kLeastLinger{2};
constexpr std::size_t kEndedLinksRemembered = 1024;

// Each unauthenticated connection costs a descriptor. When there are too many, the oldest is
// dropped, but only after it has had time to answer.
constexpr std::size_t kMostIncoming = 128;
constexpr std::chrono::seconds kTimeToAuthenticate{30};
constexpr std::chrono::milliseconds kTimeToAuthenticateWhenFull{500};

}  // namespace

Network& Network::get() {
  auto& network = per_process<Network>();
  const std::lock_guard lock(network.starting_);
  if (!network.thread_.running()) network.start();
  return network;
}

void Network::stop() {
  auto& self = per_process<Network>();
  const std::lock_guard starting(self.starting_);
  self.linger();
  self.thread_.stop([&] { eventfd_write(self.wake_event_.get(), 1); });
  std::unique_lock lock(self.mutex_);
  const auto links = std::exchange(self.links_, {});
  lock.unlock();
  // A peer dials as soon as a connection closes, and a refusal confirms the end.
  self.listener_ = {};
  for (const auto& [process, link] : links) link->end();
  lock.lock();
  self.incoming_.clear();
  self.connections_.clear();
  self.active_.clear();
  self.routes_.clear();
  self.ended_.clear();
  self.next_attempt_ = kNever;
  self.changed_links_ = {};
  self.pollables_.clear();
  self.groups_.clear();
  for (Fd* own : {&self.epoll_, &self.wake_event_}) own->reset();
}

void Network::hurry(bool hurried) { per_process<Network>().hurried_ = hurried; }

void Network::start() {
  first_choice_works_ = false;
  hurried_ = false;
  Endpoint& endpoint = Endpoint::get();
  const Settings settings = read_settings();
  settings_ = {endpoint.address().process,
               std::chrono::duration_cast<Clock::duration>(settings.heartbeat_limit),
               settings.encrypt};
  key_ = endpoint.key_of(endpoint.address());
  listener_ = listen_for_links();
  port_ = listener_.port();
  epoll_ = Fd(epoll_create1(EPOLL_CLOEXEC), "create an epoll set");
  wake_event_ = Fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event");
  // The ended links of an earlier start still refer to this object.
  if (!services_)
    services_.emplace(LinkServices{endpoint.doorbell(), Mailbox::get(), groups_, -1,
                                   [this](std::uint64_t process) { on_link_change(process); }});
  services_->epoll = epoll_.get();
  thread_.start("cr-network", [this] { serve(); });
  // A forked child gets a Network of its own here, which has no links.
  [[maybe_unused]] static const int registered =
      std::atexit([] { per_process<Network>().linger(); });
}

// Once the process has gone, its host resets a connection rather than send a lost packet again, and
// nobody replays. So it outlasts an outage, but waits only briefly for a peer that is silent
// already.
void Network::linger() {
  const Deadline soonest(kLeastLinger);
  const Deadline latest(settings_.heartbeat_limit);
  for (const auto& link : open_links()) {
    const auto silent = [&] {
      return Clock::now() - link->heard_at() > settings_.heartbeat_limit * 6 / 5;
    };
    while (!link->acknowledged() &&
           !(soonest.passed() && (hurried_ || latest.passed() || silent()))) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

std::vector<std::shared_ptr<Link>> Network::open_links() {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Link>> open;
  for (const auto& [process, link] : links_) {
    if (link->state() == Link::State::open) open.push_back(link);
  }
  return open;
}

std::shared_ptr<Link> Network::find_link(std::uint64_t process) {
  const std::lock_guard lock(mutex_);
  auto& link = links_[process];
  if (!link) link = std::make_shared<Link>(*services_, process);
  return link;
}

std::shared_ptr<Link> Network::link_to(const Route& route) {
  auto link = find_link(route.process);
  const std::lock_guard lock(mutex_);
  if (link->state() == Link::State::ended) return link;
  routes_.insert_or_assign(route.process, route);
  changed_links_.push_back(route.process);
  return link;
}

void Network::adopt(GroupId group, std::weak_ptr<Pollable> pollable) {
  const std::lock_guard lock(mutex_);
  pollables_[group] = std::move(pollable);
}

void Network::on_link_change(std::uint64_t process) {
  const std::lock_guard lock(mutex_);
  changed_links_.push_back(process);
  eventfd_write(wake_event_.get(), 1);
}

void Network::serve() {
  enum { kLinks, kListener, kRequests };
  const bool room = incoming_.size() < kMostIncoming;
  std::vector<pollfd> polled{{epoll_.get(), POLLIN, 0},
                             {room ? listener_.descriptor() : -1, POLLIN, 0},
                             {wake_event_.get(), POLLIN, 0}};
  for (const PendingConnection& incoming : incoming_) polled.push_back(incoming.interest());
  for (const std::uint64_t process : active_) connections_.at(process).add_interests(polled);
  const TimePoint wake = std::min(next_attempt_, Clock::now() + kTick);
  const auto wait = std::chrono::ceil<std::chrono::milliseconds>(wake - Clock::now());
  poll(polled.data(), polled.size(), std::max(0, static_cast<int>(wait.count())));
  std::vector<int> ready;
  for (const pollfd& entry : polled) {
    if (entry.revents != 0) ready.push_back(entry.fd);
  }
  std::ranges::sort(ready);

  const TimePoint now = Clock::now();
  if (eventfd_t count = 0; polled[kRequests].revents != 0) eventfd_read(wake_event_.get(), &count);
  if (polled[kLinks].revents != 0) handle_link_events();
  handle_link_changes();
  const unsigned shortages = descriptor_shortages();
  accept_incoming(polled[kListener].revents != 0, ready, now);
  advance_connections(ready, now);
  track_shortage(descriptor_shortages() != shortages, now);
  if (now >= next_tick_) {
    for (const auto& link : open_links()) link->service(false);
    progress_all();
    next_tick_ = now + kTick;
  }
  for (const GroupId group : groups_.take_news()) progress(group);
}

// Dials and accepts are tried again at every tick, so a brief shortage only delays them.
void Network::track_shortage(bool noted, TimePoint now) {
  constexpr std::chrono::milliseconds kBriefShortage{500};
  if (now > short_until_) short_since_ = now;
  if (noted) short_until_ = now + kBriefShortage / 2;
  out_of_descriptors_ =
      noted ? now - short_since_ > kBriefShortage : out_of_descriptors_ && now <= short_until_;
}

void Network::accept_incoming(bool waiting, const std::vector<int>& ready, TimePoint now) {
  const bool full = incoming_.size() >= kMostIncoming;
  incoming_.remove_if([&](PendingConnection& incoming) {
    if (!std::ranges::binary_search(ready, incoming.socket.get())) {
      return (full ? incoming.prove_by_when_full : incoming.prove_by).passed();
    }
    incoming.advance();
    if (incoming.handshake.state() != Handshake::State::proved) return incoming.failed();
    const std::uint64_t process = incoming.handshake.dialler();
    if (find_link(process)->state() == Link::State::ended) {
      incoming.answer(0, Handshake::Decision::link_ended);
    } else {
      activate(process)->accept_or_decline(incoming, now);
    }
    return true;
  });
  while (waiting && incoming_.size() < kMostIncoming) {
    Fd socket = listener_.accept();
    if (!socket) break;
    auto& incoming = incoming_.emplace_back(std::move(socket),
                                            Handshake::of_listener(key_, settings_.self), true);
    incoming.prove_by = Deadline(kTimeToAuthenticate);
    incoming.prove_by_when_full = Deadline(kTimeToAuthenticateWhenFull);
  }
}

/// Null if the link's end has been reported.
Connections* Network::activate(std::uint64_t process) {
  const std::lock_guard lock(mutex_);
  const auto link = links_.find(process);
  if (link == links_.end()) return nullptr;
  if (link->second->state() == Link::State::ended && std::ranges::count(ended_, process) != 0) {
    return nullptr;
  }
  const auto entry =
      connections_.try_emplace(process, link->second, *services_, settings_, first_choice_works_)
          .first;
  if (const auto route = routes_.find(process); route != routes_.end()) {
    entry->second.set_route(route->second);
  }
  active_.insert(process);
  return &entry->second;
}

void Network::handle_link_changes() {
  std::unique_lock lock(mutex_);
  std::vector<std::uint64_t> changed = std::exchange(changed_links_, {});
  std::erase_if(changed, [this](std::uint64_t process) {
    const auto link = links_.find(process);
    return link == links_.end() ||
           (link->second->state() == Link::State::unused && !connections_.contains(process));
  });
  lock.unlock();
  for (const std::uint64_t process : changed) activate(process);
}

void Network::advance_connections(const std::vector<int>& ready, TimePoint now) {
  std::vector<std::uint64_t> due(active_.begin(), active_.end());
  if (now >= next_tick_) {
    due.clear();
    for (const auto& [process, connections] : connections_) due.push_back(process);
  }
  active_.clear();
  next_attempt_ = kNever;
  for (const std::uint64_t process : due) {
    Connections& connections = connections_.at(process);
    const TimePoint next = connections.advance(ready, now);
    next_attempt_ = std::min(next_attempt_, next);
    if (next != kNever) active_.insert(process);
    if (connections.finished()) retire(process);
  }
}

void Network::retire(std::uint64_t process) {
  connections_.erase(process);
  ended_.push_back(process);
  const std::lock_guard lock(mutex_);
  routes_.erase(process);
  for (; ended_.size() > kEndedLinksRemembered; ended_.pop_front()) links_.erase(ended_.front());
}

void Network::handle_link_events() {
  std::array<epoll_event, 64> events{};
  const int ready = epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  for (const epoll_event& event : std::span(events).first(std::max(ready, 0))) {
    const std::uint64_t process = event.data.u64;
    if ((event.events & EPOLLRDHUP) == 0) {
      find_link(process)->service(true);
    } else if (Connections* connections = activate(process)) {
      connections->check_liveness();
    }
  }
}

void Network::progress(GroupId group) {
  std::unique_lock lock(mutex_);
  const auto found = pollables_.find(group);
  const auto pollable = found == pollables_.end() ? nullptr : found->second.lock();
  lock.unlock();
  if (pollable) pollable->progress();
}

void Network::progress_all() {
  std::vector<std::weak_ptr<Pollable>> all;
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(pollables_, [](const auto& each) { return each.second.expired(); });
    all.reserve(pollables_.size());
    for (const auto& [group, pollable] : pollables_) all.push_back(pollable);
  }
  for (const auto& each : all) {
    if (const auto pollable = each.lock()) pollable->progress();
  }
}

}  // namespace closeranks::internal
