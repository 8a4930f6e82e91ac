#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "membership/control_message.hpp"
#include "stage.hpp"

namespace closeranks::internal::simulation {

/// The truth about one epoch of one group. It stands in for the transport of its collectives, and
/// checks what each rank does against what any other has done, dead or alive.
class Epoch {
 public:
  struct Member {
    int process;
    std::uint64_t prepared = 0;
    bool asked_to_shrink = false;
    Time learns_at = 0;  ///< That all have entered the call, or prepared it.
    Time sees_flag_at = kForever;
  };

  Epoch(Stage& stage, const std::vector<int>& processes);

  int size() const { return static_cast<int>(members.size()); }

  void enter();
  void prepare(int rank);
  void commit(std::uint64_t call);
  // No rank is more than one call ahead of another, so totals tell.
  bool all_entered(std::uint64_t call) const { return entries_ >= call * size(); }
  bool all_prepared(std::uint64_t call) const { return preparations_ >= call * size(); }

  /// Some rank has stopped its collectives, or is about to.
  void post_flag();
  bool flagged() const { return flagged_; }
  /// Whether it is whole, and all its ranks have committed a call after `time`.
  bool worked_after(Time time) const { return !flagged_ && last_worked_ > time; }

  /// Some process holds this outcome to be decided.
  void record(Round round, const Outcome& outcome);
  /// A survivor takes so many calls to have succeeded, and the next to have failed.
  void settle(std::uint64_t succeeded);

  std::vector<int> processes() const;

  std::vector<Member> members;
  /// A member that the newcomer has not answered says so before it enters the call that would grow.
  bool newcomer_unfit = false;

 private:
  void spread_news();
  Time draw_learning_time();
  void check_no_committed_call_failed() const;

  Stage& stage_;
  std::uint64_t entries_ = 0;
  std::uint64_t preparations_ = 0;
  std::uint64_t commits_ = 0;
  std::uint64_t most_committed_ = 0;
  Time last_worked_ = 0;
  bool flagged_ = false;
  std::array<std::optional<Outcome>, 2> outcomes_;  ///< By Round.
  std::optional<std::uint64_t> succeeded_;
};

}  // namespace closeranks::internal::simulation
