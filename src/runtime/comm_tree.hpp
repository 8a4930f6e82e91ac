#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "control/control_thread.hpp"
#include "control/group.hpp"
#include "transport/shm/control_block.hpp"

namespace closeranks::internal {

class CommunicatorImpl;

/// This process's communicators that descend from one init(). The one that init() made, in any of
/// its epochs, is the *root*.
class CommTree final : public ControlThread::OobHandler {
 public:
  static std::shared_ptr<CommTree> found(std::uint64_t root);

  bool is_root(const Group& group) const { return group.id.communicator == root_; }
  void adopt(const std::shared_ptr<CommunicatorImpl>& impl);
  void disown(const CommunicatorImpl& impl);

  /// A fault that has broken one of the communicators since the root's epoch began, if any has.
  std::optional<Fault> first_fault();
  /// The root's epoch when `communicator` was made; for null, now.
  std::uint64_t generation_of(const CommunicatorImpl* impl);
  /// Breaks all that are no younger than `generation`, on every member of the root.
  void interrupt(std::uint64_t generation, const Fault& fault);

  void on_oob_message(ProcessId sender, ByteSpan payload) override;

 private:
  struct Child {
    std::weak_ptr<CommunicatorImpl> impl;
    std::uint64_t generation;  ///< The root's epoch when it was made.
  };

  GroupId topic() const { return {root_, UINT64_MAX}; }
  std::vector<std::shared_ptr<CommunicatorImpl>> living(std::uint64_t oldest,
                                                        std::uint64_t youngest);
  void break_up(std::uint64_t generation, const Fault& fault);

  std::uint64_t root_ = 0;
  std::mutex mutex_;
  std::uint64_t generation_ = 0;
  std::vector<ProcessId> processes_;
  std::map<std::uint64_t, Child> children_;  ///< By serial number.
};

}  // namespace closeranks::internal
