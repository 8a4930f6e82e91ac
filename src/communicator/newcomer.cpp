#include "base/text.hpp"
#include "collectives/validate.hpp"
#include "communicator/family.hpp"
#include "communicator/forming.hpp"
#include "communicator/growing.hpp"
#include "communicator/inbox.hpp"
#include "communicator/invitation.hpp"
#include "communicator/locating.hpp"
#include "platform/launcher_link.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::milliseconds kBetweenKnocks{50};
constexpr std::chrono::seconds kTimeToAnswerIntroduction{3};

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
  const Settings settings = read_settings();
  const Isa isa = choose_isa(settings.isa);
  FullCard mine{own_card(settings)};
  if (networked || !settings.shared_memory) mine.network = own_network_card(settings);
  const auto inbox = Inbox::open(kToNewcomers);
  const Patience patience(timeout);

  std::optional<Invitation> invitation;
  const auto read_parcels = [&] {
    for (const auto& [sender, parcel] : inbox->take_all()) {
      Reader reader(parcel);
      if (reader.get<ToNewcomer>() == ToNewcomer::introduction) {
        answer_introduction(mine, sender, reader);
      } else if (!invitation) {
        invitation = Invitation::decode(reader.rest());
      }
    }
    return invitation.has_value();
  };
  while (!invitation) {
    if (Clock::now() >= patience.deadline()) {
      throw Timeout(
          concat("init timed out after ", timeout.count(),
                 " s waiting for the job to admit this process in grow(); it must have "
                 "the job's CLOSERANKS_JOB, MASTER_PORT, CLOSERANKS_TRANSPORT and version"));
    }
    knock(mine.encode());
    sleep_until(Patience(kBetweenKnocks), read_parcels);
  }

  const Patience forming(timeout);
  Roster roster = invitation->roster();
  tell_launcher_of_admission(roster.members[roster.rank]);
  locate(roster, invitation->cards, forming);
  roster.family = Family::found(roster.id.communicator);
  return form(std::move(roster), forming, timeout, isa, "init");
}

}  // namespace closeranks::internal
