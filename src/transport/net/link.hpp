#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "transport/doorbell.hpp"
#include "transport/mailbox.hpp"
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
  /// Called when a link is first wanted, and when it has ended.
  std::function<void(std::uint64_t process)> notify_network;
};

/// The connection to one remote process, which all communicators share through Channels. Whoever
/// waits on it moves its bytes; when nobody does, the network's thread looks after it.
class Link final : FrameReader::Recipient {
 public:
  enum class State { unused, dialling, open, ended };

  Link(const LinkServices& services, std::uint64_t process)
      : services_(services), process_(process), reader_(*this) {}

  std::uint64_t process() const { return process_; }
  /// Once it has ended, all that ever arrived has been handed to the channels.
  State state() const { return state_.load(); }
  /// Why it is not open, if that is more than the peer's plain end.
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

  // For the network's thread.
  void attach(std::unique_ptr<Stream> stream, std::string description = "");
  void set_trouble(std::string trouble);
  void give_up();
  /// After an epoll event if `alerted`, else at each tick.
  void service(bool alerted);

 private:
  friend class Channel;

  std::shared_ptr<Flow> flow_for(const FrameHeader& header) override;
  void on_control(GroupId group, Bytes text) override;
  std::shared_ptr<Flow> find_flow(GroupId group, TrafficClass traffic_class);

  void move_bytes(bool read_too);
  void attend();
  void watch();
  void set_events(std::uint32_t events, int operation);
  void end();
  void wake_callers();
  bool has_sleepers() const { return callers_asleep_ || has_armed_flows_; }
  bool all_written(const Flow& flow) const;
  bool delivered(const Flow& flow);

  const LinkServices& services_;
  const std::uint64_t process_;
  std::atomic<State> state_{State::unused};
  std::atomic<bool> failed_here_{false};

  mutable std::mutex mutex_;
  std::unique_ptr<Stream> stream_;
  std::string trouble_;
  std::string description_;
  Flows flows_;
  FrameReader reader_;
  FrameWriter writer_;
  std::uint64_t safe_until_ = 0;  ///< The bytes written up to here would outlive this process.
  std::uint64_t receipt_ = 0;     ///< The peer has read up to here.
  bool callers_asleep_ = false;
  bool has_armed_flows_ = false;  ///< As of the last tick, or since.
  std::uint32_t watched_events_ = 0;
  bool attended_ = false;  ///< Whether a waiter has polled since the last tick.
};

}  // namespace closeranks::internal
