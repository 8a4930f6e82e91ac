#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "transport/doorbell.hpp"
#include "transport/mailbox.hpp"
#include "transport/net/connector.hpp"
#include "transport/net/control_inbox.hpp"
#include "transport/net/frame_reader.hpp"
#include "transport/net/frame_writer.hpp"

namespace closeranks::internal {

/// What the links of a process share.
struct LinkServices {
  Doorbell& doorbell;
  Mailbox& mailbox;
  Groups& groups;
  int epoll;
  /// Called when a link needs a connection, and when it has ended.
  std::function<void(std::uint64_t process)> notify_network;
};

/// The bytes to and from one remote process, which all communicators share through Channels.
/// Whoever waits on a link moves its bytes; when nobody does, the network's thread looks after it.
/// A link stays open when its connection breaks, and resumes on the next that it is given.
class Link final : FrameReader::Recipient {
 public:
  enum class State { unused, dialling, open, ended };

  Link(const LinkServices& services, std::uint64_t process)
      : services_(services), process_(process), reader_(*this), writer_(reader_.receipt()) {}

  std::uint64_t process() const { return process_; }
  /// Once it has ended, all that ever arrived has been handed to the channels.
  State state() const { return state_.load(); }
  /// Whether it has ended because the process is known to be dead.
  bool died() const { return died_.load(); }
  /// Whether it has never opened, although each address has had its turn.
  bool unreachable() const { return state() == State::dialling && unreachable_.load(); }
  /// When bytes last arrived, to within a tick of the network's thread.
  TimePoint heard_at() const { return heard_at_.load(); }
  /// What has gone wrong with its connections. Empty while it has one that works.
  std::string trouble() const;
  /// Such as "TCP to 10.0.0.2". Empty until the link has opened.
  std::string description() const;
  /// Whether this process has ended the link, for a fault of its own.
  bool failed_here() const { return failed_here_.load(); }

  /// Has the network dial, unless that has happened.
  void want();
  /// Moves what can be moved without waiting.
  void pump();
  /// Drops what has come for the group's calls, and whatever else does. Control messages still
  /// arrive.
  void discard(GroupId group);
  void forget(GroupId group);
  /// Whether the peer's host has all that was written, or nothing more can get there.
  bool acknowledged();
  /// To the other process's Mailbox.
  void send_control_message(Bytes message);
  /// The peer is late with an answer. Unless bytes arrive first, the network dials it again.
  void note_overdue();
  /// For good, after reading what has arrived.
  void end(bool died = false);

  // For the network's thread.
  ConnectionState connection() const { return connection_.load(); }
  /// Replaces any earlier connection.
  void attach(std::unique_ptr<Stream> stream, std::string description = "");
  /// While the peer is likely to have ended, acknowledged() does not wait for it.
  void expect_end(bool likely) { end_likely_ = likely; }
  /// Says how the attempts to connect are going.
  void set_trouble(std::string trouble, bool unreachable = false);
  /// After an epoll event if `alerted`, else at each tick.
  void service(bool alerted);

 private:
  friend class Channel;

  void on_resume(std::uint64_t position) override;
  void on_receipt(std::uint64_t position) override { writer_.acknowledge(position); }
  std::shared_ptr<Flow> flow_for(const FrameHeader& header) override;
  void on_control(GroupId group, Bytes text) override;
  std::shared_ptr<Flow> find_flow(GroupId group, TrafficClass traffic_class);

  bool move_bytes(bool read_too);
  void abandon(Flow& flow);
  void note_arrivals();
  void attend();
  void watch();
  void set_events(std::uint32_t events, int operation);
  void drain();
  void disconnect();
  void end_locked();
  void note_safe_bytes();
  void wake_callers();
  bool has_sleepers() const { return callers_asleep_ || has_armed_flows_; }
  bool all_written(const Flow& flow) const;
  bool delivered(const Flow& flow);

  const LinkServices& services_;
  const std::uint64_t process_;
  std::atomic<State> state_{State::unused};
  std::atomic<ConnectionState> connection_{ConnectionState::down};
  std::atomic<bool> failed_here_{false};
  std::atomic<bool> died_{false};
  std::atomic<bool> end_likely_{false};
  std::atomic<bool> unreachable_{false};
  std::atomic<TimePoint> heard_at_{};

  mutable std::mutex mutex_;
  std::unique_ptr<Stream> stream_;
  std::string failure_;  ///< Of the last connection, or of the link itself.
  std::string trouble_;  ///< Of the attempts to connect since.
  std::string description_;
  Flows flows_;
  FrameReader reader_;
  FrameWriter writer_;
  std::uint64_t safe_until_ = 0;  ///< The bytes written up to here would outlive this process.
  std::uint64_t read_by_last_tick_ = 0;
  bool callers_asleep_ = false;
  bool has_armed_flows_ = false;  ///< As of the last tick, or since.
  std::uint32_t watched_events_ = 0;
  bool attended_ = false;  ///< Whether a waiter has polled since the last tick.
};

}  // namespace closeranks::internal
