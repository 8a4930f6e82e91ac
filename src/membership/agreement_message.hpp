#pragma once

#include <cstdint>
#include <optional>
#include <vector>

// What the ranks of one agreement tell each other. Ranks are numbered as in the communicator.
namespace closeranks::internal {

/// What one rank believes of another. The status only ever moves down this list.
enum class MemberStatus : std::uint8_t {
  in,
  suspected,  ///< Silent or out of reach. It may be alive, and voting on the other side.
  dead,
  departed,  ///< Has never voted in this agreement, and never will.
};

/// What a rank brings to an agreement.
struct Report {
  bool operator==(const Report&) const = default;

  bool ready = false;
  bool leaving = false;        ///< The rank votes, but is no member afterwards.
  std::uint64_t prepared = 0;  ///< How many collectives the rank has the result of.
  std::vector<int> excluded;
};

struct Outcome {
  bool operator==(const Outcome&) const = default;

  std::vector<int> members;     ///< In ascending order.
  std::uint64_t committed = 0;  ///< This many collectives succeeded, and no later one did.
};

struct AgreementMessage {
  enum class Kind : std::uint8_t {
    status,    ///< To the coordinator: all that the sender knows.
    poll,      ///< From the coordinator: its view, and in `ranks` those who are not ready.
    propose,   ///< From the coordinator.
    accept,    ///< To the coordinator.
    decide,    ///< From anyone who knows the outcome.
    defeat,    ///< From the coordinator: this side is no quorum.
    suspect,   ///< The sender goes on without the receiver.
    departed,  ///< The sender has MemberStatus::departed.
  };

  bool has_view() const { return kind <= Kind::accept; }

  Kind kind;
  std::vector<MemberStatus> view;
  std::optional<Outcome> outcome;  ///< In a status, the last one that the sender accepted.
  std::vector<int> ranks;          ///< In a status, those whose death the sender witnessed.
  Report report;
  bool may_vote = false;  ///< Whether the sender's leases to its suspects have all run out.
};

}  // namespace closeranks::internal
