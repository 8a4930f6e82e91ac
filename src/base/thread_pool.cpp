#include "base/thread_pool.hpp"

#include <algorithm>
#include <exception>

#include "base/handles.hpp"
#include "base/spin_wait.hpp"
#include "base/tuning.hpp"

namespace closeranks::internal {

ThreadPool& ThreadPool::get() { return per_process<ThreadPool>(); }

void ThreadPool::run(int threads, std::size_t bytes, const void* work, Run run) {
  constexpr std::size_t kPage = 4096;
  const std::unique_lock leading(leading_, std::try_to_lock);
  if (!leading) return run(work, 0, bytes);
  start_helpers(threads);
  const auto hands = std::min<std::size_t>(threads, helpers_.size() + 1);
  part_bytes_ =
      round_up(std::max((bytes + hands - 1) / hands, tuning::kSmallestPartForAThread), kPage);
  if (part_bytes_ >= bytes) return run(work, 0, bytes);
  const auto parts = static_cast<int>((bytes + part_bytes_ - 1) / part_bytes_);
  work_ = work;
  run_ = run;
  bytes_ = bytes;
  unfinished_ = parts;
  unclaimed_ = (1U << parts) - 1;
  unclaimed_.notify_all();

  // Each thread has its own part, which keeps that in its cache. The leader takes over from those
  // that are late, so a core that is busy after all holds up nothing.
  for (int part = 0; part < parts; ++part) try_part(part);
  SpinWait spin(SpinWait::Role::foreground);
  while (const int unfinished = unfinished_.load()) {
    if (!spin.pause(false, [this] { return unfinished_.load() == 0; }))
      unfinished_.wait(unfinished);
  }
}

void ThreadPool::stop() {
  ThreadPool& pool = get();
  const std::lock_guard leading(pool.leading_);
  pool.unclaimed_ = kStop;
  pool.unclaimed_.notify_all();
  for (std::thread& helper : std::exchange(pool.helpers_, {})) helper.join();
  pool.unclaimed_ = 0;
}

void ThreadPool::start_helpers(int threads) try {
  helpers_.reserve(threads);
  for (auto part = static_cast<int>(helpers_.size()) + 1; part < threads; ++part) {
    helpers_.push_back(start_thread("cr-copy", [this, part] { help(part); }));
  }
} catch (const std::exception&) {
  // At the limit on threads, the work goes to those that exist.
}

void ThreadPool::help(int part) {
  SpinWait spin(SpinWait::Role::foreground);
  const auto has_part = [&] { return (unclaimed_.load() >> part & 1) != 0; };
  for (std::uint32_t unclaimed = 0; (unclaimed = unclaimed_.load()) != kStop;) {
    if ((unclaimed >> part & 1) != 0) {
      try_part(part);
      spin.restart();
    } else if (!spin.pause(false, has_part)) {
      unclaimed_.wait(unclaimed);
      spin = SpinWait(SpinWait::Role::foreground);
    }
  }
}

void ThreadPool::try_part(int part) {
  const std::uint32_t bit = 1U << part;
  if ((unclaimed_.fetch_and(~bit) & bit) == 0) return;
  const std::size_t offset = part * part_bytes_;
  run_(work_, offset, std::min(part_bytes_, bytes_ - offset));
  if (--unfinished_ == 0) unfinished_.notify_one();
}

}  // namespace closeranks::internal
