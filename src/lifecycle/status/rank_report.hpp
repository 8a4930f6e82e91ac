#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/serialize.hpp"
#include "base/time.hpp"

namespace closeranks::internal {

/// Starts the name of each socket that answers `closeranks status`. The user, the pid and the
/// process's id follow, with a slash between them.
inline constexpr const char* kStatusSockets = "closeranks/status/";

/// What a process tells `closeranks status`. Ranks go by their ids throughout.
struct RankReport {
  struct Member {
    enum class State : std::uint32_t { here, elsewhere, ended };

    std::uint64_t process;
    std::int32_t id;
    State state;
  };

  struct Wait {
    std::string what;
    Clock::duration lasted;
    std::vector<int> awaited;
    /// Not so for a background send or recv, until the program waits for it.
    bool holds_up = true;
    /// In init(): an id that all ranks of the rendezvous share. `awaited` then lists them all, come
    /// or not.
    std::uint64_t meeting = 0;
    /// A background collective for which no thread waits: the program may yet act on its own.
    bool unattended = false;
  };

  /// A communicator's collectives, or its sends and receives.
  struct History {
    std::string title;
    std::vector<std::string> calls;  ///< Oldest first.
  };

  Bytes encode() const;
  /// Throws closeranks::Error if it is malformed or another version's.
  static RankReport decode(ByteSpan bytes);

  std::int32_t id = -1;         ///< Unknown for a newcomer that is not yet admitted.
  Clock::duration quiet;        ///< Since a call last began or ended.
  std::vector<Member> members;  ///< Of all its open communicators.
  std::vector<Wait> waits;
  std::vector<std::string> faults;
  std::vector<History> histories;
};

}  // namespace closeranks::internal
