#include "diagnostics/timeline.hpp"

#include <algorithm>
#include <iomanip>
#include <numeric>

#include "base/dtype.hpp"
#include "runtime/recording/wording.hpp"

namespace closeranks::internal {
namespace {

using EventKind = TraceEvent::Kind;
using Details = TimelineFile::Details;

constexpr std::chrono::milliseconds kSpanAlwaysWritten{1};
constexpr std::chrono::microseconds kHoldUpWorthShowing{50};
constexpr std::size_t kMostRowsInSummary = 16;
// Calls that overlap take the lanes after this one.
constexpr int kHoldUpLane = 1;

// Viewers give pid 0 a meaning.
int track_of(int process) { return process + 1; }

bool is_call(EventKind kind) {
  return kind == EventKind::blocking_call || kind == EventKind::background_call;
}

const char* category_of(EventKind kind) {
  return is_call(kind) ? "call" : kind == EventKind::wait ? "wait" : "phase";
}

Details details_of(const CallRecord& record, const std::vector<int>& members) {
  Details details;
  if (record.kind == CallRecord::Kind::collective) {
    details.add("number", static_cast<std::int64_t>(record.number));
  } else {
    if (record.peer >= 0 && record.peer < std::ssize(members))
      details.add("peer", members[record.peer]);
    details.add("tag", record.tag);
  }
  if (record.bytes != 0) {
    details.add("bytes", static_cast<std::int64_t>(record.bytes));
    details.add("dtype", name_of(record.dtype));
  }
  return details.add("group", spell_ranks(members));
}

}  // namespace

std::string Timeline::Process::name() const {
  return id < 0 ? concat("pid ", pid) : concat("rank ", id);
}

Timeline::Timeline(std::string path, std::uint64_t most_spans)
    : file_(std::move(path)),
      blame_([this](int process, TimePoint start, TimePoint end) {
        if (end - start < kHoldUpWorthShowing || !has_room_for(end - start)) return;
        file_.add_span(track_of(process), kHoldUpLane, "late", "keeps others waiting", start, end,
                       {});
      }),
      room_(most_spans) {}

int Timeline::add_process(int pid) {
  processes_.push_back({pid});
  return static_cast<int>(processes_.size()) - 1;
}

bool Timeline::has_room_for(Clock::duration span) {
  const bool written = room_ > 0 || span >= kSpanAlwaysWritten;
  if (room_ > 0) --room_;
  if (!written) ++left_out_;
  return written;
}

void Timeline::take(int process, const TraceEvent& event, ByteSpan body) {
  blame_.set_time(event.time);
  if (event.kind == EventKind::joined) {
    join(process, event, body);
  } else if (event.kind == EventKind::left) {
    blame_.leave(process, event.group);
    processes_[process].broken.erase(event.group);
  } else if (event.kind == EventKind::end || event.kind == EventKind::harmless_end) {
    if (!body.empty()) mark_failure(process, event, as_text(body));
    close_span(process, event, as_text(body));
  } else {
    open_span(process, event, body);
  }
}

void Timeline::join(int process, const TraceEvent& event, ByteSpan body) {
  std::vector<int> members;
  for (Reader reader(body); !reader.empty();) members.push_back(reader.get<int>());
  int& id = processes_[process].id;
  if (id < 0) id = members.at(event.record.peer);
  if (event.group.epoch != 0) {
    file_.add_moment(track_of(process), "recovery", concat("epoch ", event.group.epoch), event.time,
                     Details().add("group", spell_ranks(members)));
  }
  blame_.join(process, event.group, event.record.peer, std::move(members));
}

void Timeline::open_span(int process, const TraceEvent& event, ByteSpan body) {
  std::vector<bool>& lanes = processes_[process].lanes_in_use;
  const auto lane = static_cast<int>(std::find(lanes.begin(), lanes.end(), false) - lanes.begin());
  if (lane == std::ssize(lanes)) lanes.push_back(true);
  lanes[lane] = true;

  const CallRecord& record = event.record;
  Span span{event, event.kind == EventKind::phase ? std::string(as_text(body)) : record.name(),
            lane, -1};
  if (event.kind == EventKind::wait) span.name.insert(0, "wait for ");
  const bool blocks = event.kind != EventKind::background_call;
  if (blocks) blame_.block(process, 1);
  if (record.kind != CallRecord::Kind::collective) {
    if (blocks) span.peer = blame_.process_of(event.group, record.peer);
    if (span.peer >= 0) blame_.want(span.peer, 1);
  } else if (is_call(event.kind)) {
    blame_.enter(process, event.group, record.number);
  }
  processes_[process].open.emplace(event.span, std::move(span));
}

void Timeline::close_span(int process, const TraceEvent& event, std::string_view error) {
  const auto found = processes_[process].open.extract(event.span);
  if (!found) return;
  const auto& [start, name, lane, peer] = found.mapped();
  processes_[process].lanes_in_use[lane] = false;
  if (start.kind != EventKind::background_call) blame_.block(process, -1);
  if (peer >= 0) blame_.want(peer, -1);

  // A broken communicator may refuse any number of calls, so those are subject to the limit too.
  const bool phase = start.kind == EventKind::phase;
  const bool unfinished = event.kind == EventKind::left;
  if (!phase && !unfinished && !has_room_for(event.time - start.time)) return;
  Details details;
  if (!phase) {
    const bool ended_as_call = is_call(start.kind) && !unfinished;
    details =
        details_of(ended_as_call ? event.record : start.record, blame_.members_of(start.group));
    details.add("epoch", static_cast<std::int64_t>(start.group.epoch));
  }
  if (!error.empty()) details.add("error", error);
  file_.add_span(track_of(process), kHoldUpLane + 1 + lane, category_of(start.kind),
                 name + (unfinished            ? " (unfinished)"
                         : event.record.failed ? " (failed)"
                                               : ""),
                 start.time, event.time, details);
}

void Timeline::mark_failure(int process, const TraceEvent& event, std::string_view error) {
  if (event.kind == EventKind::end) {
    blame_.break_group(event.group);
    if (!processes_[process].broken.insert(event.group).second) return;
  }
  file_.add_moment(track_of(process), "failure", error.substr(0, error.find(':')), event.time,
                   Details().add("error", error));
}

void Timeline::end_process(int process, TimePoint time, const char* how) {
  blame_.set_time(time);
  Process& ended = processes_[process];
  while (!ended.open.empty()) {
    close_span(process, {EventKind::left, ended.open.begin()->first, {}, {}, time}, "");
  }
  blame_.end(process);
  const int track = track_of(process);
  file_.add_moment(track, "end", concat(ended.name(), " ", how), time, {});
  file_.name_track(track,
                   ended.id < 0 ? ended.name() : concat(ended.name(), " (pid ", ended.pid, ")"),
                   ended.id);
  file_.name_lane(track, kHoldUpLane, "late");
  for (int lane = 0; lane < std::ssize(ended.lanes_in_use); ++lane) {
    file_.name_lane(track, kHoldUpLane + 1 + lane, lane == 0 ? "calls" : "calls at the same time");
  }
}

std::string Timeline::finish() {
  file_.close();
  return processes_.empty() ? "" : summary();
}

std::string Timeline::summary() {
  std::vector<int> order(processes_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [this](int process) { return blame_.account_of(process).held_up; });
  std::ostringstream out;
  const auto row = [&](const std::string& name, const std::string& held_up, const std::string& last,
                       const std::string& blocked) {
    out << std::left << std::setw(12) << name << std::right << std::setw(20) << held_up
        << std::setw(22) << last << std::setw(12) << blocked << "\n";
  };
  row("", "kept others waiting", "came last", "in calls");
  for (const int process : std::span(order).first(std::min(order.size(), kMostRowsInSummary))) {
    const Blame::Account account = blame_.account_of(process);
    row(processes_[process].name(), spell_time(account.held_up),
        concat(account.came_last, " of ", account.collectives), spell_time(account.blocked));
  }
  if (order.size() > kMostRowsInSummary) {
    out << "and " << order.size() - kMostRowsInSummary << " more\n";
  }
  const Clock::duration longest = blame_.account_of(order[0]).held_up;
  out << (longest == Clock::duration()
              ? "No rank kept the others waiting.\n"
              : concat("The others waited longest for ", processes_[order[0]].name(), ": ",
                       spell_time(longest), ".\n"));
  if (left_out_ != 0) {
    out << "The timeline leaves out " << left_out_ << " spans of under "
        << kSpanAlwaysWritten.count() << " ms; --max-spans raises the limit.\n";
  }
  return out.str();
}

}  // namespace closeranks::internal
