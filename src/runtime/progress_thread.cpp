#include "runtime/progress_thread.hpp"

#include <algorithm>

#include "base/handles.hpp"
#include "base/memory_reserve.hpp"
#include "transport/shm/endpoint.hpp"

namespace closeranks::internal {
namespace {

// A peer may freeze between publishing and ringing. All parked queues are looked at together.
TimePoint next_sweep(TimePoint now) {
  constexpr Clock::duration kInterval = std::chrono::milliseconds(100);
  return now + kInterval - now.time_since_epoch() % kInterval;
}

/// Has the doorbell rung for the queue's next work. Returns when to look at the queue regardless.
TimePoint park(ProgressQueue& queue, TimePoint now) {
  const TimePoint due = queue.supervise(now, nullptr);
  queue.arm(kProgressThread);
  return queue.advance() ? now : due;
}

}  // namespace

void ProgressThread::start() {
  auto& self = per_process<ProgressThread>();
  self.thread_.start("cr-progress", [&self] { self.run_once(Endpoint::get().doorbell()); });
}

void ProgressThread::stop() {
  auto& self = per_process<ProgressThread>();
  self.thread_.stop([] { Endpoint::get().doorbell().ring(kProgressThread); });
  self.take_adopted();
  self.polled_ = {};
  self.parked_.clear();
  self.entries_.clear();
  const std::lock_guard lock(self.mutex_);
  self.sweep_at_ = kNever;
}

// Most callers come back to wait before there is any work, so a wake-up would be wasted. If the
// thread is due to sweep anyway, the caller therefore parks the queue in the thread's place.
void ProgressThread::adopt(const std::shared_ptr<ProgressQueue>& queue) {
  auto& self = per_process<ProgressThread>();
  std::unique_lock lock(self.mutex_);
  if (self.adopted_.empty() || self.adopted_.back() != queue) self.adopted_.push_back(queue);
  const TimePoint sweep = self.sweep_at_;
  lock.unlock();
  if (sweep == kNever || park(*queue, Clock::now()) < sweep)
    Endpoint::get().doorbell().ring(kProgressThread, queue->group_id());
}

void ProgressThread::run_once(Doorbell& doorbell) {
  const std::uint32_t ticket = doorbell.ticket();
  const TimePoint sweep = take_adopted();
  doorbell.take_marks([this](std::size_t bucket) {
    auto entry = entries_.lower_bound({bucket, nullptr});
    for (; entry != entries_.end() && entry->first.first == bucket; ++entry) unpark(entry->second);
  });
  while (!parked_.empty() && parked_.begin()->first <= Clock::now())
    unpark(*parked_.begin()->second);
  std::erase_if(polled_, [this](Entry* entry) { return !poll(*entry); });
  if (!polled_.empty() || thread_.stopping()) return;
  doorbell.sleep(ticket, kProgressThread,
                 std::min(sweep, parked_.empty() ? kNever : parked_.begin()->first));
}

/// Returns the time of the next sweep, if one is due.
TimePoint ProgressThread::take_adopted() {
  const TimePoint now = Clock::now();
  std::unique_lock lock(mutex_);
  auto adopted = std::exchange(adopted_, {});
  if (!adopted.empty()) sweep_at_ = next_sweep(now);
  if (sweep_at_ <= now) sweep_at_ = kNever;
  const TimePoint sweep = sweep_at_;
  lock.unlock();
  for (auto& queue : adopted) {
    const Key key{Doorbell::bucket_of(queue->group_id()), queue.get()};
    const auto [entry, added] = entries_.try_emplace(key, Entry{std::move(queue)});
    added ? polled_.push_back(&entry->second) : unpark(entry->second);
  }
  return sweep;
}

void ProgressThread::unpark(Entry& entry) {
  if (entry.parked_until == kNever) return;
  parked_.erase({std::exchange(entry.parked_until, kNever), &entry});
  entry.spin.count_sleep();
  polled_.push_back(&entry);
}

/// False once the entry has been parked or dropped.
bool ProgressThread::poll(Entry& entry) {
  ProgressQueue& queue = *entry.queue;
  // A caller that stops driving has the queue adopted again if anything is left.
  if (queue.idle() || queue.driven()) {
    entries_.erase({Doorbell::bucket_of(queue.group_id()), &queue});
    return false;
  }
  entry.parked_until = drive(entry);
  if (entry.parked_until != kNever) parked_.emplace(entry.parked_until, &entry);
  return entry.parked_until == kNever;
}

/// Returns until when to park the entry, or kNever to go on polling.
TimePoint ProgressThread::drive(Entry& entry) {
  ProgressQueue& queue = *entry.queue;
  const ReserveScope reserve;
  try {
    if (queue.advance_or_pause(entry.spin)) return kNever;
    const TimePoint now = Clock::now();
    const TimePoint due = park(queue, now);
    if (due > now && !queue.idle()) return std::min(due, next_sweep(now));
    entry.spin.restart();
  } catch (const std::exception& error) {
    const ReserveScope patient(ReserveScope::WhenEmpty::wait);
    queue.report_failure(error);
  }
  return kNever;
}

}  // namespace closeranks::internal
