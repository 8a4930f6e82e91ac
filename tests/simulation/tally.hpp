#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace closeranks::internal::simulation {

/// What a long run must reach if its passing is to mean anything.
enum class Path : std::uint8_t {
  step,
  message,
  call,
  epoch,
  third_epoch,
  crash,
  coordinator_died_proposing,
  coordinator_died_deciding,
  outcome_adopted,
  vote_awaited_lease,
  defeat,
  voted_out,
  excluded,
  abstained,
  departure,
  doubt_upheld,
  doubt_rolled_back,
  prepared_while_sealing,
  timeout,
  late_rank_kept,
  sole_survivor,
  minority_evicted,
  job_thawed,
  sleeper_defeated,
  non_elastic_epoch,
  second_group_epoch,
  refusal,
  link_resumed,
  stalled_connection_replaced,
  crossed_dials,
  link_given_up,
  outage_outlasted,
  death_in_pause_survived,
  grown_epoch,
  grown_by_decision,
  unclaimed_epoch_agreed,
};

inline constexpr std::array kPathNames = {
    "steps",
    "messages delivered",
    "calls committed",
    "epochs after the first",
    "third or later epochs",
    "crashes and exits",
    "coordinators that died while proposing",
    "coordinators that died while deciding",
    "proposals that adopted an earlier outcome",
    "votes withheld for a lease",
    "ranks defeated for want of a quorum",
    "ranks voted out",
    "ranks excluded",
    "ranks that abstained",
    "answers from departed ranks",
    "calls in doubt upheld",
    "calls in doubt rolled back",
    "calls prepared while sealing on one host",
    "calls that timed out",
    "late ranks waited for",
    "epochs of a sole survivor",
    "ranks evicted by a clean partition",
    "jobs frozen and resumed whole",
    "sleepers defeated after the others went on",
    "later epochs of non-elastic groups",
    "later epochs of second groups",
    "dials refused by a firewall",
    "links resumed",
    "stalled connections replaced",
    "dials that crossed",
    "links given up",
    "jobs that outlasted their network's faults",
    "jobs that went on after a death in a pause",
    "epochs made by grow",
    "grow calls upheld by a commit decision",
    "agreements in epochs that a rank had yet to enter",
};
static_assert(kPathNames.size() == static_cast<std::size_t>(Path::unclaimed_epoch_agreed) + 1);

struct Tally {
  void count(Path path, bool reached = true) {
    counts[static_cast<std::size_t>(path)] += reached ? 1 : 0;
  }

  std::array<std::uint64_t, kPathNames.size()> counts{};
  double slowest_recovery = 0;  ///< From the end of the last fault, in heartbeat limits.
};

}  // namespace closeranks::internal::simulation
