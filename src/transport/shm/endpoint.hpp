#pragma once

#include <sched.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "base/handles.hpp"
#include "base/hmac.hpp"
#include "base/serialize.hpp"
#include "base/service_thread.hpp"
#include "base/system.hpp"
#include "base/waiter.hpp"
#include "transport/doorbell.hpp"
#include "transport/group_set.hpp"
#include "transport/shm/liveness_futex.hpp"

namespace closeranks::internal {

/// How to reach a process. Only the members of its job get to see it.
struct Address {
  std::uint64_t host;
  std::uint64_t process;
  std::array<std::uint64_t, 2> secret;
};

/// A link to a process on this host, which may be this one.
class Peer {
 public:
  /// Once this is true, everything that the process wrote to shared memory before it began to die
  /// is visible.
  bool dead() const { return dead_.load() || liveness_futex().owner_died(); }
  /// Later than dead(): once all that it sent has been taken in.
  bool drained() const { return dead_.load(); }
  Doorbell& doorbell() const { return page().doorbell; }

  /// For this process: tells its peers where it runs, and returns that CPU.
  int publish_cpu() const {
    const int cpu = sched_getcpu();
    // Without a change there is no store, so the line stays in the peers' caches.
    if (!last_ran_on(cpu)) page().last_cpu.store(cpu, std::memory_order_relaxed);
    return cpu;
  }
  bool last_ran_on(int cpu) const { return page().last_cpu.load(std::memory_order_relaxed) == cpu; }

 private:
  friend class Endpoint;

  /// What a process shares with all its peers on the host.
  struct Page {
    Doorbell doorbell;
    alignas(2 * kCacheLine) LivenessFutex liveness_futex;
    std::atomic<int> last_cpu;
    alignas(2 * kCacheLine) std::atomic<bool> has_backlog;
  };

  Page& page() const { return *reinterpret_cast<Page*>(doorbell_page_.data()); }
  LivenessFutex& liveness_futex() const { return page().liveness_futex; }

  /// Gives back all but the object, which closed communicators may still hold.
  void disconnect();

  mutable std::mutex socket_mutex_;
  Fd socket_;
  Fd pidfd_;
  Mapping doorbell_page_;
  std::atomic<bool> dead_{false};
};

/// This process's Unix listener and its connections to the other processes of the host, which all
/// communicators share. A thread accepts connections, and puts messages and deaths in the Mailbox.
class Endpoint {
 public:
  static Endpoint& get() { return per_process<Endpoint>(); }

  /// Takes a new address. Nothing else may be called before.
  void start();
  /// To its peers the process has then ended.
  void stop();

  const Address& address() const { return address_; }
  Doorbell& doorbell() const { return self_->doorbell(); }

  /// What a caller must prove that it holds. It also depends on CLOSERANKS_JOB, which no store
  /// sees.
  Digest key_of(const Address& address) const;

  /// The link to a process on this host, made if need be. It may be dead. Null if time runs out.
  std::shared_ptr<Peer> reach(const Address& address, const Waiter& waiter);

  /// Sends as much of the start of a message as the peer has room for, and returns the rest.
  static ByteSpan send_control_message(const Peer& peer, ByteSpan message);

  /// Whether agreement messages have yet to be sent. Peers read this after the process's death.
  void set_backlog(bool backlog) const { self_->page().has_backlog = backlog; }

  /// False if the peer has died or is not reading.
  bool send_segment(const Peer& peer, GroupId group, const Fd& segment) const;
  /// Empty until a peer has sent it. The doorbell rings when it comes. Throws closeranks::Error if
  /// this process had no room for the descriptor.
  Fd take_segment(GroupId group);
  /// Drops the segment, now or whenever it comes.
  void refuse_segment(GroupId group);

 private:
  struct Incoming {
    Fd socket;
    Deadline admit_by;  ///< None once it has shown the secret.
    std::uint64_t process = 0;
    Bytes message;  ///< What has come of the next one.
  };

  void watch(const Fd& fd, std::uint64_t process = 0) const;
  void serve();
  void accept_incoming();
  bool read_packets(Incoming& incoming);
  std::shared_ptr<Peer> make_dead_peer(std::uint64_t process) const;
  void mark_dead(std::uint64_t process);

  ServiceThread thread_;
  Address address_{};
  std::string job_;
  Fd listener_;
  Fd epoll_;
  Fd doorbell_file_;
  std::shared_ptr<Peer> self_;  ///< It outlasts stop(), so the doorbell has one address for life.
  std::map<int, Incoming> incoming_;  ///< By descriptor. Only the thread uses it.

  std::mutex mutex_;
  std::map<std::uint64_t, std::shared_ptr<Peer>> peers_;
  std::map<GroupId, Fd> segments_;
  GroupSet unwanted_segments_;
};

}  // namespace closeranks::internal
