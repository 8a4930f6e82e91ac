#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "membership/agreement_message.hpp"
#include "random.hpp"

namespace closeranks::internal::simulation {

/// True time in nanoseconds, which no process can read.
using Time = std::int64_t;
inline constexpr Time kForever = std::numeric_limits<Time>::max() / 4;

struct Fault {
  enum class Kind : std::uint8_t {
    crash,
    freeze,
    hold_one_way,  ///< Messages from the victims to the others wait, as in a partition.
    hold,          ///< In both directions.
    sever,         ///< Both ends give up the link, as for a fault of their own.
    reset,
    reject,      ///< A firewall resets all that goes from the victims to the others.
    close_idle,  ///< A proxy closes the liveness connections, and may reset the others.
    dawdle,      ///< The program is late, but the membership protocol answers.
    abstain,
    close,
  };

  /// Brings the fault forward into the middle of some process's step.
  struct Ambush {
    std::optional<AgreementMessage::Kind> sending;  ///< Without it, any step will do.
    int steps_to_spare;
    bool strikes_sender;  ///< In place of the victims.
  };

  Kind kind;
  Time delay;  ///< After the previous fault.
  Time span;
  std::vector<int> victims;
  std::vector<int> others;
  std::optional<Ambush> ambush;
  bool loses_messages = false;  ///< A crash loses all that are on their way, and not just a suffix.
  bool unconfirmed = false;     ///< The host goes down with the process.
};

/// What must become of a rank that does not die, abstain or close, and that nobody excludes.
enum class Fate : std::uint8_t { either, stays, evicted };

struct GroupPlan {
  std::vector<int> processes;  ///< By rank, in the first epoch.
  bool elastic;
  bool one_host;
  std::vector<Fate> fates;  ///< By process.
  std::optional<int> newcomer;
  std::uint64_t grow_call = 0;  ///< In each epoch, until the newcomer is admitted.
};

struct ProcessPlan {
  int id;
  int host;
  Time heartbeat_limit;
  Time call_timeout;
  Time clock_offset;
  Time clock_per_mille;  ///< Its clock's rate.
};

/// All that is fixed before a run.
struct Scenario {
  enum class Theme : std::uint8_t {
    chaos,
    coup,
    deaths,
    lateness,
    partition,
    job_freeze,
    sleepers,
    outages,
    death_in_pause,
  };

  int size() const { return static_cast<int>(processes.size()); }

  Theme theme;
  Time limit;               ///< The least heartbeat limit. The greatest is at most twice that.
  Time latency;             ///< The most that a message takes, unless its channel is slow.
  Time reaction;            ///< How long a process lets its work pile up.
  Time confirmation;        ///< The most that a dying process takes to close its sockets.
  bool slow_channels;       ///< Some take a good part of the limit.
  bool exclusions = false;  ///< Ranks may exclude others when they shrink.
  bool exits = false;       ///< A process may exit once it is out of all its groups.
  std::vector<ProcessPlan> processes;
  std::vector<GroupPlan> groups;
  std::vector<Fault> faults;
};

/// With `size` 0 it picks a small one.
Scenario draw_scenario(Random& random, int size);

const char* name_of(Scenario::Theme theme);
const char* name_of(Fault::Kind kind);

}  // namespace closeranks::internal::simulation
