#include <mutex>
#include <set>

#include "base/descriptor_limit.hpp"
#include "base/text.hpp"
#include "collectives/check/validate.hpp"
#include "control/oob_queue.hpp"
#include "lifecycle/comm_tree.hpp"
#include "lifecycle/connect.hpp"
#include "lifecycle/grow.hpp"
#include "lifecycle/join_grant.hpp"
#include "lifecycle/services.hpp"
#include "lifecycle/status/status_server.hpp"
#include "platform/launcher_link.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::milliseconds kBetweenRequests{50};
constexpr std::chrono::seconds kTimeToAnswerIntroduction{3};

/// Takes the members' OOB messages even after init() has given up. An unused grant must be
/// declined, or the members would wait for this process's vote.
class JoinHandler final : public ControlThread::OobHandler {
 public:
  /// OOB messages are kept only during this scope.
  class Scope {
   public:
    Scope() : handler_(per_process<JoinHandler>()) {
      const std::lock_guard lock(handler_.mutex_);
      handler_.expecting_ = true;
      ControlThread::get().subscribe(kToNewcomers, handler_.self_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      const std::lock_guard lock(handler_.mutex_);
      handler_.expecting_ = false;
      handler_.introductions_.clear();
      if (const auto unused = std::exchange(handler_.grant_, {}))
        ControlThread::get().close(unused->id);
    }

    OobQueue::OobMessages take_introductions() {
      const std::lock_guard lock(handler_.mutex_);
      return std::exchange(handler_.introductions_, {});
    }
    std::optional<JoinGrant> take_grant() {
      const std::lock_guard lock(handler_.mutex_);
      return std::exchange(handler_.grant_, {});
    }

   private:
    JoinHandler& handler_;
  };

  void on_oob_message(ProcessId sender, ByteSpan payload) override {
    Reader reader(payload);
    const std::lock_guard lock(mutex_);
    if (reader.get<ToNewcomer>() == ToNewcomer::introduction) {
      if (expecting_) append(introductions_.emplace_back(sender, Bytes()).second, reader.rest());
    } else if (JoinGrant grant = JoinGrant::decode(reader.rest()); seen_.insert(grant.id).second) {
      if (!std::exchange(expecting_, false)) return ControlThread::get().close(grant.id);
      grant_ = std::move(grant);
    }
    Endpoint::get().doorbell().ring(kCallers);
  }

 private:
  const std::shared_ptr<JoinHandler> self_{this, [](JoinHandler* /*never_destroyed*/) {}};
  std::mutex mutex_;
  bool expecting_ = false;
  OobQueue::OobMessages introductions_;
  std::optional<JoinGrant> grant_;
  std::set<GroupId> seen_;  ///< Every member sends the same grant.
};

void answer_introduction(const FullPeerInfo& mine, ProcessId member, Reader introduction) {
  const auto topic = introduction.get<GroupId>();
  try {
    pair_with(mine, FullPeerInfo::decode(std::string(as_text(introduction.rest()))),
              Waiter(kTimeToAnswerIntroduction));
  } catch (const Timeout&) {
    return;  // The member has frozen, which the others will find out.
  }
  ControlThread::get().watch(member);
  ControlThread::get().send({member}, topic, {});
}

}  // namespace

std::shared_ptr<CommunicatorImpl> join_as_newcomer(const SendJoinRequest& send_request,
                                                   bool networked, Seconds timeout) {
  validate_timeout(timeout);
  const LifecycleScope scope;
  const Settings settings = read_settings();
  const Isa isa = choose_isa(settings.isa);
  FullPeerInfo mine{own_peer_info(settings)};
  if (networked || !settings.shared_memory) mine.network = own_net_address(settings);
  const Phase phase("init, until the job admits it in grow()");
  JoinHandler::Scope expectation;
  const Waiter waiter(timeout, watch_descriptors());

  std::optional<JoinGrant> grant;
  const auto read_oob_messages = [&] {
    for (const auto& [sender, payload] : expectation.take_introductions()) {
      answer_introduction(mine, sender, Reader(payload));
    }
    grant = expectation.take_grant();
    return grant.has_value();
  };
  while (!grant) {
    if (waiter.deadline().passed()) {
      throw Timeout(concat("init timed out after ", timeout.count(),
                           " s waiting for the job to admit this process in grow(); it must have "
                           "the job's CLOSERANKS_JOB, MASTER_PORT, CLOSERANKS_TRANSPORT, "
                           "CLOSERANKS_ENCRYPT and version, and members on other hosts must be "
                           "able to dial it, at CLOSERANKS_PORTS behind a firewall"));
    }
    send_request(mine.encode());
    if (!sleep_until(Waiter(kBetweenRequests), read_oob_messages)) waiter.check();
  }

  const Group invited = grant->group();
  tell_launcher_of_admission(invited.members[invited.rank]);
  const auto tree = CommTree::found(grant->id.communicator);
  CommTree::subscribe(tree);
  return accept_grant(*grant, tree, timeout, isa, "init");
}

}  // namespace closeranks::internal
