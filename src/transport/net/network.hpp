#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "base/handles.hpp"
#include "base/service_thread.hpp"
#include "base/socket/listening_socket.hpp"
#include "transport/net/connections.hpp"

namespace closeranks::internal {

/// Something that must go on answering remote ranks while the program is busy elsewhere.
class Pollable {
 public:
  /// Called on the network's thread: at each tick, and when a control message has come for its
  /// group.
  virtual void progress() = 0;

 protected:
  ~Pollable() = default;
};

/// This process's TCP listener and its links to remote processes. The network starts with the first
/// communicator that needs it, and its thread makes the connections.
class Network {
 public:
  static Network& get();
  /// Ends all links, once their last bytes are acknowledged. get() starts it again.
  static void stop();
  /// Whether stop() and the exit wait only briefly for a link that is in an outage.
  static void hurry(bool hurried);

  std::uint16_t port() const { return port_; }
  bool encrypts() const { return settings_.encrypt; }
  /// Whether connections have been held up for a while by a lack of descriptors.
  bool out_of_descriptors() const { return out_of_descriptors_.load(); }
  Groups& groups() { return groups_; }

  /// The link to a process. It connects when it is first used.
  std::shared_ptr<Link> link_to(const Route& route);
  void adopt(GroupId group, std::weak_ptr<Pollable> pollable);

 private:
  void start();
  void linger();
  std::vector<std::shared_ptr<Link>> open_links();
  std::shared_ptr<Link> find_link(std::uint64_t process);
  void on_link_change(std::uint64_t process);

  void serve();
  void track_shortage(bool noted, TimePoint now);
  void accept_incoming(bool waiting, const std::vector<int>& ready, TimePoint now);
  Connections* activate(std::uint64_t process);
  void handle_link_changes();
  void advance_connections(const std::vector<int>& ready, TimePoint now);
  void retire(std::uint64_t process);
  void handle_link_events();
  void progress(GroupId group);
  void progress_all();

  std::mutex starting_;
  ServiceThread thread_;
  std::atomic<bool> out_of_descriptors_{false};
  std::atomic<bool> hurried_{false};
  LinkSettings settings_{};
  Digest key_{};
  ListeningSocket listener_;
  std::uint16_t port_ = 0;
  Fd epoll_;
  Fd wake_event_;
  Groups groups_;
  std::optional<LinkServices> services_;

  // Only the thread uses these.
  bool first_choice_works_ = false;
  TimePoint next_tick_;
  TimePoint short_since_;
  TimePoint short_until_;
  std::list<PendingConnection> incoming_;
  std::map<std::uint64_t, Connections> connections_;
  std::set<std::uint64_t> active_;  ///< Those that are dialling, or have news.
  TimePoint next_attempt_ = kNever;
  /// The links that ended last are kept, since a new one would start again from the first byte.
  std::deque<std::uint64_t> ended_;

  std::mutex mutex_;
  std::map<std::uint64_t, std::shared_ptr<Link>> links_;
  std::map<std::uint64_t, Route> routes_;
  std::vector<std::uint64_t> changed_links_;
  std::map<GroupId, std::weak_ptr<Pollable>> pollables_;
};

}  // namespace closeranks::internal
