#include "transport/net/network.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <thread>

#include "base/descriptor_limit.hpp"
#include "base/log.hpp"
#include "base/system.hpp"
#include "platform/network/listening.hpp"
#include "transport/shm/endpoint.hpp"
#include "transport/ucx/ucx.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::milliseconds kTick{20};
constexpr std::chrono::seconds kLongestLinger{2};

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
  for (const auto& [process, link] : links) link->give_up();
  lock.lock();
  self.incoming_.clear();
  self.dials_.clear();
  self.connected_to_.clear();
  self.probes_.clear();
  self.routes_.clear();
  self.changed_links_ = {};
  self.pollables_.clear();
  self.groups_.clear();
  self.listener_ = {};
  for (Fd* own : {&self.epoll_, &self.wake_event_}) own->reset();
}

void Network::start() {
  Endpoint& endpoint = Endpoint::get();
  process_ = endpoint.address().process;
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

// Once the process has gone, its host resets a connection rather than send a lost packet again.
void Network::linger() {
  const Deadline give_up(kLongestLinger);
  for (const auto& link : open_links()) {
    while (!link->acknowledged() && !give_up.passed()) {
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
  routes_.insert_or_assign(route.process, route);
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

void Network::connect(Link& link, Fd socket, Fabric fabric) {
  const auto address = peer_address_of(socket);
  if (address) connected_to_[link.process()] = *address;
  const std::string description = concat(fabric == Fabric::ucx ? "UCX" : "TCP", " to ",
                                         address ? address->text() : "a closed socket");
  log_line(LogLevel::debug, "a link has opened: ", description);
  try {
    if (fabric == Fabric::ucx) start_ucx();
    link.attach(fabric == Fabric::ucx ? make_ucx_stream(std::move(socket))
                                      : make_tcp_stream(std::move(socket)),
                description);
  } catch (const Error& error) {
    link.set_trouble(error.what());
    link.give_up();
  }
}

void Network::serve() {
  enum { kLinks, kListener, kRequests };
  const bool room = incoming_.size() < kMostIncoming;
  std::vector<pollfd> polled{{epoll_.get(), POLLIN, 0},
                             {room ? listener_.descriptor() : -1, POLLIN, 0},
                             {wake_event_.get(), POLLIN, 0}};
  for (const PendingConnection& incoming : incoming_) polled.push_back(incoming.interest());
  for (const auto& [process, dial] : dials_) dial.add_interests(polled);
  for (const LivenessProbe& probe : probes_) polled.push_back(probe.interest());
  poll(polled.data(), polled.size(), kTick.count());

  const TimePoint now = Clock::now();
  if (eventfd_t count = 0; polled[kRequests].revents != 0) eventfd_read(wake_event_.get(), &count);
  if (polled[kLinks].revents != 0) handle_link_events();
  handle_link_changes(now);
  advance_probes(polled, now);
  const unsigned shortages = descriptor_shortages();
  advance_dials(polled, now);
  accept_incoming(polled[kListener].revents != 0, polled);
  track_shortage(descriptor_shortages() != shortages, now);
  if (now >= next_tick_) {
    tick();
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

void Network::accept_incoming(bool waiting, const std::vector<pollfd>& polled) {
  const bool full = incoming_.size() >= kMostIncoming;
  incoming_.remove_if([&](PendingConnection& incoming) {
    if (std::ranges::find(polled, incoming.socket.get(), &pollfd::fd)->revents == 0) {
      return (full ? incoming.prove_by_when_full : incoming.prove_by).passed();
    }
    incoming.advance();
    if (incoming.handshake.state() != Handshake::State::proved) return incoming.failed();
    accept_or_decline(incoming);
    return true;
  });
  while (waiting && incoming_.size() < kMostIncoming) {
    Fd socket = listener_.accept();
    if (!socket) break;
    incoming_.push_back({std::move(socket), Handshake::of_listener(key_, process_), true,
                         Deadline(kTimeToAuthenticate), Deadline(kTimeToAuthenticateWhenFull)});
  }
}

// When two processes dial each other at once, the one with the lower id keeps its dial if that has
// got far enough to have been taken.
void Network::accept_or_decline(PendingConnection& incoming) {
  const std::uint64_t process = incoming.handshake.dialler();
  const std::shared_ptr<Link> link = find_link(process);
  const auto own = dials_.find(process);
  const bool outranked = own != dials_.end() && own->second.committed() && process_ < process;
  const bool take = link->state() < Link::State::open && !outranked;
  incoming.answer(take);
  if (!take || incoming.failed()) return;
  dials_.erase(process);
  connect(*link, std::move(incoming.socket), incoming.handshake.fabric());
}

void Network::handle_link_changes(TimePoint now) {
  const std::lock_guard lock(mutex_);
  for (const std::uint64_t process : std::exchange(changed_links_, {})) {
    const auto link = links_.find(process);
    const Link::State state = link == links_.end() ? Link::State::ended : link->second->state();
    if (state == Link::State::dialling) dials_.try_emplace(process, routes_.at(process), process_);
    if (state != Link::State::ended ||
        std::ranges::count(probes_, process, &LivenessProbe::process) != 0)
      continue;
    // A refusal from any address but one that the process offered and has used proves nothing.
    const auto address = connected_to_.extract(process);
    const auto route = routes_.find(process);
    if (address && route != routes_.end() &&
        std::ranges::count(route->second.addresses, address.mapped()) != 0) {
      probes_.emplace_back(process, address.mapped(), route->second.port, now);
    } else {
      Mailbox::get().drop({Mailbox::Item::Kind::lost_touch, process});
    }
  }
}

void Network::advance_probes(const std::vector<pollfd>& polled, TimePoint now) {
  using Kind = Mailbox::Item::Kind;
  probes_.remove_if([&](LivenessProbe& probe) {
    const auto finding = probe.advance(polled, now);
    if (!finding) return false;
    Mailbox::get().drop(
        {finding == LivenessProbe::Finding::dead ? Kind::died : Kind::lost_touch, probe.process()});
    return true;
  });
}

void Network::advance_dials(const std::vector<pollfd>& polled, TimePoint now) {
  for (auto entry = dials_.begin(); entry != dials_.end();) {
    Dial& dial = entry->second;
    const std::shared_ptr<Link> link = find_link(entry->first);
    dial.advance(polled, now);
    if (Fd socket = dial.take_socket()) {
      connect(*link, std::move(socket), dial.route().fabric);
    } else {
      link->set_trouble(dial.account());
      if (dial.hopeless()) link->give_up();
    }
    entry = link->state() == Link::State::dialling ? std::next(entry) : dials_.erase(entry);
  }
}

void Network::handle_link_events() {
  std::array<epoll_event, 64> events{};
  const int ready = epoll_wait(epoll_.get(), events.data(), events.size(), 0);
  for (int index = 0; index < ready; ++index) find_link(events[index].data.u64)->service(true);
}

void Network::tick() {
  {
    const std::lock_guard lock(mutex_);
    std::erase_if(links_, [this](const auto& entry) {
      const bool spent =
          entry.second->state() == Link::State::ended && entry.second.use_count() == 1;
      // A process may have ended before this one got to see its route; what it said is still due.
      return spent && !connected_to_.contains(entry.first) && routes_.erase(entry.first) != 0;
    });
  }
  for (const auto& link : open_links()) link->service(false);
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
