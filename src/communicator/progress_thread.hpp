#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "communicator/activity.hpp"

namespace closeranks::internal {

/// Drives the requests that no caller is waiting for. There is one per process, started on demand.
class ProgressThread {
 public:
  /// Keeps the activity alive and moving until it is idle.
  static void adopt(std::shared_ptr<Activity> activity);

 private:
  [[noreturn]] void run(Doorbell& doorbell);
  std::vector<std::shared_ptr<Activity>> unattended();

  std::mutex mutex_;
  bool started_ = false;
  std::vector<std::shared_ptr<Activity>> activities_;
};

}  // namespace closeranks::internal
