#include "diagnostics/tracer.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <queue>

#include "base/socket/unix.hpp"
#include "base/system.hpp"
#include "base/text.hpp"

namespace closeranks::internal {
namespace {

constexpr int kMillisecondsBetweenReads = 10;

int pid_of_peer(const Fd& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length);
  return peer.pid;
}

/// False if the ring is empty.
bool peek_event(const TraceRing& ring, TraceEvent& event) {
  const std::uint64_t position = ring.read.load(std::memory_order_relaxed);
  if (position == ring.written.load(std::memory_order_acquire)) return false;
  ring.get(position, std::as_writable_bytes(std::span(&event, 1)));
  if (event.body_bytes >= TraceRing::kBytes) throw Error("a rank's trace is corrupt");
  return true;
}

}  // namespace

Tracer::Tracer(std::string path, std::uint64_t most_spans)
    : timeline_(std::move(path), most_spans) {
  while (!listener_) {
    name_ = concat("closeranks/trace/", random_word());
    listener_ = listen_on(name_, SOCK_SEQPACKET);
  }
}

std::string Tracer::run(int stop) {
  for (bool stopping = false, hurry = false; !stopping;) {
    const TimePoint began = Clock::now();
    stopping = await_news(stop, hurry);
    const TimePoint now = Clock::now();
    // Only a backlog is worth reading at once; otherwise the ranks have better use for the CPU.
    hurry = read_events(now) && Clock::now() - now > now - began;
    end_sources(now, stopping);
  }
  return timeline_.finish() + warnings_;
}

bool Tracer::await_news(int stop, bool hurry) {
  std::vector<pollfd> watched{{stop, POLLIN, 0}, {listener_.get(), POLLIN, 0}};
  for (const Source& source : sources_) watched.push_back({source.socket.get(), POLLIN, 0});
  poll(watched.data(), watched.size(), hurry ? 0 : kMillisecondsBetweenReads);
  while (Fd socket = accept_from(listener_)) sources_.push_back({std::move(socket)});
  std::size_t index = 2;
  for (Source& source : sources_) {
    if (index >= watched.size() || watched[index++].revents != 0) greet(source);
  }
  return watched[0].revents != 0;
}

// A process sends one packet, with its ring, and then holds the socket until it ends.
void Tracer::greet(Source& source) {
  while (true) {
    std::uint64_t version = 0;
    std::span<std::byte> packet = std::as_writable_bytes(std::span(&version, 1));
    std::vector<Fd> descriptors;
    const Received received = receive_packet(source.socket, packet, descriptors);
    source.hung_up = received != Received::nothing_yet;
    if (received != Received::packet || source.ring != nullptr) return;
    const int pid = pid_of_peer(source.socket);
    if (version != kTraceVersion || descriptors.empty()) {
      warnings_ += concat("Process ", pid, " is missing: ",
                          descriptors.empty() ? "descriptors ran out; raise ulimit -n.\n"
                                              : "it runs another version of closeranks.\n");
      return;
    }
    source.memory = Mapping(descriptors[0], sizeof(TraceRing));
    source.ring = reinterpret_cast<TraceRing*>(source.memory.data());
    source.process = timeline_.add_process(pid);
  }
}

bool Tracer::read_events(TimePoint until) {
  struct Next {
    TraceEvent event;
    const Source* source;
    bool operator<(const Next& other) const { return event.time > other.event.time; }
  };
  std::priority_queue<Next> earliest;
  const auto look_at = [&](const Source& source) {
    Next next{{}, &source};
    if (source.ring != nullptr && peek_event(*source.ring, next.event) &&
        next.event.time <= until) {
      earliest.push(next);
    }
  };
  for (const Source& source : sources_) look_at(source);
  const bool any = !earliest.empty();
  for (Bytes body; !earliest.empty();) {
    const auto [event, source] = earliest.top();
    earliest.pop();
    const std::uint64_t position = source->ring->read.load(std::memory_order_relaxed);
    body.resize(event.body_bytes);
    source->ring->get(position + sizeof event, body);
    source->ring->read.store(position + sizeof event + body.size(), std::memory_order_release);
    timeline_.take(source->process, event, body);
    look_at(*source);
  }
  return any;
}

void Tracer::end_sources(TimePoint now, bool all) {
  std::erase_if(sources_, [&](const Source& source) {
    if (source.ring == nullptr) return source.hung_up;
    const bool abandoned = source.ring->abandoned && source.ring->read == source.ring->written;
    if (!all && !source.hung_up && !abandoned) return false;
    if (abandoned) {
      warnings_ += concat("The trace of process ", pid_of_peer(source.socket),
                          " ends early, because its events were not read in time.\n");
    }
    timeline_.end_process(source.process, now,
                          source.hung_up && !abandoned ? "ended" : "is traced no further");
    return true;
  });
}

}  // namespace closeranks::internal
