#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "control/group.hpp"
#include "membership/group_table.hpp"
#include "transport/mailbox.hpp"
#include "transport/shm/control_block.hpp"

namespace closeranks::internal {

/// The thread that runs this process's MembershipProtocol, so that heartbeats and votes go out
/// while the program is busy. The thread also carries out-of-band (OOB) messages, which need no
/// working communicator. No method waits for the thread, and the thread takes only locks that are
/// held briefly.
class ControlThread {
 public:
  /// A communicator, as the thread sees it.
  class Client : public GroupTable::Client {
   public:
    virtual void take_fault(const Fault& fault) = 0;

   protected:
    ~Client() = default;
  };

  class OobHandler {
   public:
    virtual void on_oob_message(ProcessId sender, ByteSpan payload) = 0;

   protected:
    ~OobHandler() = default;
  };

  static ControlThread& get() { return per_process<ControlThread>(); }

  /// Before run(), and before anything is posted.
  void start();
  /// The thread's body. After each pass, may_end() is told whether any group is open or agreeing.
  void run(const std::function<bool(bool has_groups)>& may_end);
  bool has_tasks();
  /// After run().
  void stop();

  std::chrono::duration<double> heartbeat_limit() const { return heartbeat_limit_; }

  /// Records the route to a process: a peer or a link. The first route stays.
  std::shared_ptr<PeerLiveness> introduce(ProcessId process, std::shared_ptr<Peer> peer,
                                          std::shared_ptr<Link> link);
  /// Starts the heartbeats, and so connects.
  void watch(ProcessId process);

  /// Watches the ranks on this host, and those whose link is in use; if elastic, all.
  void open(const Group& group, const std::weak_ptr<Client>& client);
  void close(GroupId group);
  /// Breaks a group on its other members, including those that have yet to open it.
  void announce(const Group& group, const Fault& fault);
  /// What another member has announced for a group that is not open here. The doorbell rings when
  /// it comes.
  std::optional<Fault> announced(GroupId group);
  /// Runs `task` on the thread.
  void post_to_protocol(std::function<void(MembershipProtocol&)> task);

  /// OOB messages wait for a topic's first handler, and are dropped once the handler has gone.
  void subscribe(GroupId topic, std::weak_ptr<OobHandler> handler);
  void send(std::vector<ProcessId> receivers, GroupId topic, ByteSpan payload);

 private:
  struct PeerRoute {
    std::shared_ptr<PeerLiveness> peer_liveness;
    std::shared_ptr<Peer> peer;
    std::shared_ptr<Link> link;
  };

  /// The latest about one process. Requests are numbered, so that each is passed on only once.
  struct DialRequest {
    std::uint64_t number = 0;
    std::uint64_t answered = 0;
    TimePoint seen_at;
  };

  struct Topic {
    bool subscribed = false;
    std::weak_ptr<OobHandler> handler;
    std::vector<std::pair<ProcessId, Bytes>> waiting;
  };

  void post(std::function<void()> task);
  void post_control_message(std::vector<ProcessId> receivers, Bytes message);
  /// Returns when to run again at the latest.
  TimePoint run_once();
  void take_announcement(GroupId group, const Fault& fault);
  void take(const Mailbox::Item& item, TimePoint now);
  void on_control_message(ProcessId sender, ByteSpan message, TimePoint now);
  void take_end(ProcessId process, Mailbox::Item::Kind kind, TimePoint now);
  void deliver(Topic& topic);
  void pass_on(const MembershipProtocol::Progress& progress);
  void take_news(GroupId group, const RecoveryState& recovery);
  void hear_links(TimePoint now);
  void request_dial(ProcessId process, TimePoint now);
  void take_dial_request(ProcessId process, std::uint64_t number, TimePoint now);
  void take_word_of_death(ProcessId process, std::uint64_t number);
  void flood(const Bytes& message);
  bool flush();
  std::optional<PeerRoute> route_to(ProcessId process);

  std::chrono::duration<double> heartbeat_limit_{};
  ProcessId self_ = 0;

  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
  std::map<ProcessId, PeerRoute> routes_;
  std::map<GroupId, Fault> announced_;

  // Only the thread uses the rest.
  std::optional<MembershipProtocol> protocol_;
  bool muted_ = false;
  bool backlog_ = false;  ///< Whether an agreement's message may be among the unsent.
  std::optional<GroupTable> groups_;
  TimePoint links_heard_at_;
  std::map<ProcessId, DialRequest> dial_requests_;
  std::map<GroupId, Topic> topics_;
  std::map<ProcessId, std::deque<Bytes>> unsent_;
  /// The processes that ended last, in case one is introduced only after its end.
  std::map<ProcessId, Mailbox::Item::Kind> ended_;
  std::deque<ProcessId> order_of_ends_;
};

}  // namespace closeranks::internal
