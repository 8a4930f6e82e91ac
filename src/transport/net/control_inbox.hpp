#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "base/serialize.hpp"
#include "transport/group_set.hpp"

namespace closeranks::internal {

/// The control messages that have come for one group, from any link.
class ControlInbox {
 public:
  struct Item {
    std::uint64_t process;
    Bytes text;
  };

  bool empty() const { return empty_.load(); }

  void drop(Item item) {
    const std::lock_guard lock(mutex_);
    items_.push_back(std::move(item));
    empty_ = false;
  }

  std::vector<Item> take_all() {
    const std::lock_guard lock(mutex_);
    empty_ = true;
    return std::exchange(items_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<Item> items_;
  std::atomic<bool> empty_{true};
};

/// The groups of this process. A frame may arrive before its group is made here, or after its end.
class Groups {
 public:
  /// Null for a group that has ended.
  std::shared_ptr<ControlInbox> box(GroupId group) {
    const std::lock_guard lock(mutex_);
    if (retired_.contains(group)) return nullptr;
    auto& box = boxes_[group];
    if (!box) box = std::make_shared<ControlInbox>();
    return box;
  }

  /// False for a group that has ended.
  bool drop(GroupId group, ControlInbox::Item item) {
    const auto found = box(group);
    if (!found) return false;
    found->drop(std::move(item));
    const std::lock_guard lock(mutex_);
    with_news_.insert(group);
    return true;
  }

  /// The groups for which a control message has come since the last call.
  std::set<GroupId> take_news() {
    const std::lock_guard lock(mutex_);
    return std::exchange(with_news_, {});
  }

  /// Allocates nothing for a group from before clear(), when the memory reserve may have gone.
  void retire(GroupId group) {
    const std::lock_guard lock(mutex_);
    if (boxes_.erase(group) != 0) retired_.insert(group);
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    boxes_.clear();
    with_news_.clear();
    retired_ = {};
  }

 private:
  std::mutex mutex_;
  std::map<GroupId, std::shared_ptr<ControlInbox>> boxes_;
  std::set<GroupId> with_news_;
  GroupSet retired_;
};

}  // namespace closeranks::internal
