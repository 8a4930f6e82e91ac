#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "base/handles.hpp"

namespace closeranks::internal {

class CommunicatorImpl;

/// The open communicators of this process.
class Registry {
 public:
  static Registry& get() { return per_process<Registry>(); }

  /// Returns the key for remove().
  std::uint64_t add(std::weak_ptr<CommunicatorImpl> impl) {
    const std::lock_guard lock(mutex_);
    return open_.emplace(++added_, std::move(impl)).first->first;
  }

  void remove(std::uint64_t key) {
    const std::lock_guard lock(mutex_);
    open_.erase(key);
  }

  /// Null once the communicator is closed or dropped.
  std::shared_ptr<CommunicatorImpl> find(std::uint64_t key) {
    const std::lock_guard lock(mutex_);
    const auto found = open_.find(key);
    return found == open_.end() ? nullptr : found->second.lock();
  }

  /// Oldest first.
  std::vector<std::shared_ptr<CommunicatorImpl>> all() {
    std::vector<std::shared_ptr<CommunicatorImpl>> impls;
    const std::lock_guard lock(mutex_);
    impls.reserve(open_.size());
    for (const auto& [key, each] : open_) {
      if (auto impl = each.lock()) impls.push_back(std::move(impl));
    }
    return impls;
  }

 private:
  std::mutex mutex_;
  std::uint64_t added_ = 0;
  std::map<std::uint64_t, std::weak_ptr<CommunicatorImpl>> open_;
};

}  // namespace closeranks::internal
