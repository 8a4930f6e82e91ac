#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "control/control_thread.hpp"
#include "runtime/communicator_impl.hpp"

namespace closeranks::internal {

/// The communicators that descend from one init(), which interrupt() breaks together. The *root* is
/// the communicator that init() made, in any of its epochs.
class CommTree final : public ControlThread::OobHandler {
 public:
  static std::shared_ptr<CommTree> found(std::uint64_t root);
  /// Other ranks' interruptions wait until this call.
  static void subscribe(const std::shared_ptr<CommTree>& tree);

  /// Fills in the group's place in the tree, before its communicator is made.
  void add(Group& group);
  /// The root's current epoch.
  std::uint64_t generation();
  /// This process's open communicators that were made in the given epochs of the root.
  std::vector<std::shared_ptr<CommunicatorImpl>> made_in(std::uint64_t first, std::uint64_t last);
  /// Breaks those made up to `generation`, on every member of the root.
  void interrupt(std::uint64_t generation, const Fault& fault);

  void on_oob_message(ProcessId sender, ByteSpan payload) override;

 private:
  GroupId topic() const { return {root_, UINT64_MAX}; }

  std::uint64_t root_ = 0;
  std::mutex mutex_;
  std::uint64_t generation_ = 0;
  std::vector<ProcessId> processes_;  ///< Of the root's current epoch.
};

}  // namespace closeranks::internal
