#include <mutex>
#include <set>

#include "base/descriptor_limit.hpp"
#include "base/text.hpp"
#include "collectives/check/validate.hpp"
#include "control/oob_queue.hpp"
#include "lifecycle/connect.hpp"
#include "lifecycle/grow.hpp"
#include "lifecycle/join_grant.hpp"
#include "lifecycle/status/status_server.hpp"
#include "platform/launcher_link.hpp"
#include "runtime/comm_tree.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::milliseconds kBetweenKnocks{50};
constexpr std::chrono::seconds kTimeToAnswerIntroduction{3};

/// Takes the members' parcels for the life of the process, since an invitation that it does not
/// take up must be declined: the members would wait for its vote.
class Reception final : public Envoy::Addressee {
 public:
  /// Parcels are kept for as long as it lives.
  class Visit {
   public:
    Visit() : reception_(per_process<Reception>()) {
      const std::lock_guard lock(reception_.mutex_);
      reception_.expecting_ = true;
      Envoy::get().subscribe(kToNewcomers, reception_.self_);
    }
    Visit(const Visit&) = delete;
    Visit& operator=(const Visit&) = delete;
    ~Visit() {
      const std::lock_guard lock(reception_.mutex_);
      reception_.expecting_ = false;
      reception_.introductions_.clear();
      if (const auto unused = std::exchange(reception_.invitation_, {}))
        Envoy::get().close(unused->id);
    }

    Inbox::Parcels take_introductions() {
      const std::lock_guard lock(reception_.mutex_);
      return std::exchange(reception_.introductions_, {});
    }
    std::optional<Invitation> take_invitation() {
      const std::lock_guard lock(reception_.mutex_);
      return std::exchange(reception_.invitation_, {});
    }

   private:
    Reception& reception_;
  };

  void take_parcel(ProcessId sender, ByteSpan parcel) override {
    Reader reader(parcel);
    const std::lock_guard lock(mutex_);
    if (reader.get<ToNewcomer>() == ToNewcomer::introduction) {
      if (expecting_) append(introductions_.emplace_back(sender, Bytes()).second, reader.rest());
    } else if (Invitation invitation = Invitation::decode(reader.rest());
               seen_.insert(invitation.id).second) {
      if (!std::exchange(expecting_, false)) return Envoy::get().close(invitation.id);
      invitation_ = std::move(invitation);
    }
    Endpoint::get().doorbell().ring(kCallers);
  }

 private:
  const std::shared_ptr<Reception> self_{this, [](Reception* /*never_destroyed*/) {}};
  std::mutex mutex_;
  bool expecting_ = false;
  Inbox::Parcels introductions_;
  std::optional<Invitation> invitation_;
  std::set<GroupId> seen_;  ///< Every member sends the same invitation.
};

void answer_introduction(const FullCard& mine, ProcessId member, Reader introduction) {
  const auto topic = introduction.get<GroupId>();
  try {
    pair_with(mine, FullCard::decode(std::string(as_text(introduction.rest()))),
              Patience(kTimeToAnswerIntroduction));
  } catch (const Timeout&) {
    return;  // It has frozen, and the others will find that out.
  }
  Envoy::get().watch(member);
  Envoy::get().send({member}, topic, {});
}

}  // namespace

std::shared_ptr<Engine> join_as_newcomer(const Knock& knock, bool networked, Seconds timeout) {
  validate_timeout(timeout);
  const LifecycleScope scope;
  const Settings settings = read_settings();
  const Isa isa = choose_isa(settings.isa);
  FullCard mine{own_card(settings)};
  if (networked || !settings.shared_memory) mine.network = own_network_card(settings);
  const Phase phase("init, until the job admits it in grow()");
  Reception::Visit visit;
  const Patience patience(timeout, watch_descriptors());

  std::optional<Invitation> invitation;
  const auto read_parcels = [&] {
    for (const auto& [sender, parcel] : visit.take_introductions()) {
      answer_introduction(mine, sender, Reader(parcel));
    }
    invitation = visit.take_invitation();
    return invitation.has_value();
  };
  while (!invitation) {
    if (patience.deadline().passed()) {
      throw Timeout(
          concat("init timed out after ", timeout.count(),
                 " s waiting for the job to admit this process in grow(); it must have "
                 "the job's CLOSERANKS_JOB, MASTER_PORT, CLOSERANKS_TRANSPORT and version"));
    }
    knock(mine.encode());
    if (!sleep_until(Patience(kBetweenKnocks), read_parcels)) patience.check();
  }

  const Roster invited = invitation->roster();
  tell_launcher_of_admission(invited.members[invited.rank]);
  return take_up(*invitation, Family::found(invitation->id.communicator), timeout, isa, "init");
}

}  // namespace closeranks::internal
