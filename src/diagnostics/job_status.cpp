#include "diagnostics/job_status.hpp"

#include <algorithm>
#include <iomanip>
#include <map>
#include <set>

#include "base/hash.hpp"
#include "runtime/recording/wording.hpp"

namespace closeranks::internal {
namespace {

using MemberState = RankReport::Member::State;

constexpr std::chrono::seconds kLongWait{1};
constexpr std::size_t kLastCallsOfCulprit = 3;
constexpr std::size_t kLongestCommand = 80;

std::vector<int> listed(const std::set<int>& ranks) { return {ranks.begin(), ranks.end()}; }

/// Processes that share a communicator, or are meeting to form one, are one job.
std::vector<std::vector<Answer>> sort_into_jobs(std::vector<Answer> answers) {
  std::map<std::uint64_t, std::uint64_t> merged_into;
  const auto job_of = [&](std::uint64_t name) {
    std::uint64_t job = name;
    while (merged_into.contains(job)) job = merged_into[job];
    if (job != name) merged_into[name] = job;
    return job;
  };
  const auto merge = [&](std::uint64_t one, std::uint64_t other) {
    const std::pair jobs(job_of(one), job_of(other));
    if (jobs.first != jobs.second) merged_into[jobs.first] = jobs.second;
  };
  std::set<std::uint64_t> members;
  for (const Answer& answer : answers) {
    if (!answer.report) continue;
    for (const auto& member : answer.report->members) {
      merge(answer.process, member.process);
      members.insert(member.process);
    }
    for (const auto& wait : answer.report->waits) {
      if (wait.meeting != 0) merge(answer.process, wait.meeting);
    }
  }
  // If a whole job is stopped, only the command shows what belongs together.
  for (const Answer& answer : answers) {
    if (!answer.report && !members.contains(answer.process))
      merge(answer.process, hash_text(answer.command));
  }
  std::ranges::sort(answers, {}, &Answer::pid);
  std::map<std::uint64_t, std::size_t> places;
  std::vector<std::vector<Answer>> jobs;
  for (Answer& answer : answers) {
    const auto [place, added] = places.emplace(job_of(answer.process), jobs.size());
    if (added) jobs.emplace_back();
    jobs[place->second].push_back(std::move(answer));
  }
  return jobs;
}

class JobStatus {
 public:
  explicit JobStatus(std::vector<Answer> answers) : answers_(std::move(answers)) {
    for (const Answer& answer : answers_) {
      if (!answer.report) continue;
      for (const auto& member : answer.report->members) {
        ids_.emplace(member.process, member.id);
        states_[member.id] = std::max(states_[member.id], member.state);
      }
      if (answer.report->id >= 0) ids_.emplace(answer.process, answer.report->id);
      faults_.insert(answer.report->faults.begin(), answer.report->faults.end());
    }
    std::ranges::stable_sort(answers_, {}, [this](const Answer& each) { return id_of(each); });
    for (Answer& answer : answers_) {
      if (answer.report) take_waits(id_of(answer), answer.report->waits);
    }
    // A cycle is no deadlock if one of its ranks is free to go on. That one holds up the others.
    if (std::ranges::none_of(awaited_, [this](int id) { return is_culprit(id); })) {
      for (const int id : deadlocked()) {
        if (!blocked_.contains(id)) long_waits_.erase(id);
      }
    }
  }

  std::string text(bool with_calls) const {
    std::ostringstream out;
    out << answers_[0].command.substr(0, kLongestCommand) << "\n";
    out << row("rank", "pid", "for", "doing");
    for (const Answer& answer : answers_) out << rows_of(answer, with_calls);
    for (const auto& [state, where] : {std::pair(MemberState::elsewhere, "On other hosts: "),
                                       std::pair(MemberState::ended, "Ended: ")}) {
      const std::vector<int> ranks = ranks_that_are(state);
      if (!ranks.empty()) out << where << spell_ranks(ranks) << ".\n";
    }
    for (const std::string& fault : faults_) out << "Fault: " << fault << ".\n";
    out << summary();
    return out.str();
  }

 private:
  template <class Rank, class Pid>
  static std::string row(const Rank& rank, const Pid& pid, const std::string& time,
                         const std::string& doing) {
    return concat(std::setw(6), rank, std::setw(9), pid, std::setw(10), time, "  ", doing, "\n");
  }

  int id_of(const Answer& answer) const {
    const auto found = ids_.find(answer.process);
    return found == ids_.end() ? -1 : found->second;
  }

  std::vector<int> ranks_that_are(MemberState wanted) const {
    std::vector<int> ranks;
    for (const auto& [id, state] : states_) {
      if (state == wanted) ranks.push_back(id);
    }
    return ranks;
  }

  void take_waits(int id, std::vector<RankReport::Wait>& waits) {
    for (RankReport::Wait& wait : waits) {
      for (const Answer& other : answers_) {
        if (wait.meeting == 0 || !other.report) continue;
        if (std::ranges::count(other.report->waits, wait.meeting, &RankReport::Wait::meeting) != 0)
          std::erase(wait.awaited, id_of(other));
      }
      std::ranges::sort(wait.awaited);
      if (!wait.holds_up || wait.lasted < kLongWait || wait.awaited.empty()) continue;
      long_waits_[id].insert(wait.awaited.begin(), wait.awaited.end());
      awaited_.insert(wait.awaited.begin(), wait.awaited.end());
      if (!wait.unattended) blocked_.insert(id);
    }
  }

  bool is_culprit(int id) const { return awaited_.contains(id) && !long_waits_.contains(id); }

  static bool in_a_call(const RankReport& report) {
    return std::ranges::any_of(report.waits, &RankReport::Wait::holds_up);
  }

  std::string rows_of(const Answer& answer, bool with_calls) const {
    const int id = id_of(answer);
    std::string rows;
    const auto add = [&](const std::string& time, const std::string& doing) {
      rows += rows.empty() ? row(id < 0 ? "?" : concat(id), answer.pid, time, doing)
                           : row("", "", time, doing);
    };
    if (!answer.report) {
      add("", answer.no_report_reason);
      return rows;
    }
    const RankReport& report = *answer.report;
    if (!in_a_call(report)) {
      add(spell_time(report.quiet),
          report.members.empty() ? "has no open communicator" : "outside any call");
    }
    for (const RankReport::Wait& wait : report.waits) {
      add(spell_time(wait.lasted),
          wait.what + (wait.awaited.empty() ? "" : ", waiting for " + spell_ranks(wait.awaited)));
    }
    for (const auto& [title, calls] : report.histories) {
      if (with_calls) {
        add("", concat("last ", title, ":"));
        for (const std::string& call : calls) add("", "  " + call);
      } else if (is_culprit(id)) {
        const auto last = std::span(calls).last(std::min(calls.size(), kLastCallsOfCulprit));
        add("", concat("last ", title, ": ", join(last)));
      }
    }
    return rows;
  }

  /// Completes "it ...".
  std::string reason_for(int id) const {
    for (const Answer& answer : answers_) {
      if (id_of(answer) != id) continue;
      if (!answer.report) return answer.no_report_reason;
      const auto attended = [](const auto& wait) { return wait.holds_up && !wait.unattended; };
      if (std::ranges::any_of(answer.report->waits, attended) || answer.report->quiet < kLongWait)
        return "is busy with other calls";
      return "stays outside any call";
    }
    const auto known = states_.find(id);
    if (known == states_.end()) return "has not reached init() on this host";
    return known->second == MemberState::ended       ? "has ended"
           : known->second == MemberState::elsewhere ? "is on another host; ask there"
                                                     : "is out of this command's sight";
  }

  /// Those on a cycle of waits, without the ranks that only wait for them.
  std::vector<int> deadlocked() const {
    std::set<int> ranks = awaited_;
    for (std::size_t before = 0; std::exchange(before, ranks.size()) != ranks.size();) {
      std::set<int> still;
      for (const int id : ranks) still.insert(long_waits_.at(id).begin(), long_waits_.at(id).end());
      ranks = std::move(still);
    }
    return listed(ranks);
  }

  std::string summary() const {
    const auto answered = [](const Answer& answer) { return answer.report.has_value(); };
    if (std::ranges::none_of(answers_, answered)) return "";
    if (awaited_.empty())
      return concat("No rank has waited ", kLongWait.count(), " s for another.\n");
    std::map<std::string, std::set<int>> culprits;
    for (const int id : awaited_) {
      if (is_culprit(id)) culprits[reason_for(id)].insert(id);
    }
    if (culprits.empty()) {
      return concat(
          "Deadlock: every rank that is waited for waits too: ", spell_ranks(deadlocked()), ".\n");
    }
    std::string lines;
    for (const auto& [reason, ranks] : culprits) {
      lines += concat("Held up by ", spell_ranks(listed(ranks)),
                      ranks.size() == 1 ? ", which " : ", each of which ", reason, ".\n");
    }
    return lines;
  }

  std::vector<Answer> answers_;
  std::map<std::uint64_t, int> ids_;
  std::map<int, MemberState> states_;
  std::set<std::string> faults_;
  std::map<int, std::set<int>> long_waits_;  ///< For whom each rank has waited long.
  std::set<int> awaited_;
  std::set<int> blocked_;  ///< Those with a thread in such a wait.
};

bool has_finished(const Answer& answer) {
  return answer.report && answer.report->members.empty() && answer.report->waits.empty();
}

}  // namespace

std::vector<std::string> describe_jobs(std::vector<Answer> answers, bool with_calls) {
  std::vector<std::string> texts;
  for (std::vector<Answer>& job : sort_into_jobs(std::move(answers))) {
    if (std::ranges::all_of(job, has_finished)) continue;
    texts.push_back(JobStatus(std::move(job)).text(with_calls));
  }
  return texts;
}

}  // namespace closeranks::internal
