#include "lifecycle/comm_tree.hpp"

#include "base/memory_reserve.hpp"
#include "control/fault_message.hpp"
#include "runtime/registry.hpp"

namespace closeranks::internal {

std::shared_ptr<CommTree> CommTree::found(std::uint64_t root) {
  // Not make_shared: the control thread's weak pointer would keep the whole object's memory.
  std::shared_ptr<CommTree> tree = std::make_unique<CommTree>();
  tree->root_ = root;
  return tree;
}

void CommTree::subscribe(const std::shared_ptr<CommTree>& tree) {
  const ReserveScope reserve;
  ControlThread::get().subscribe(tree->topic(), tree);
}

void CommTree::add(Group& group) {
  const std::lock_guard lock(mutex_);
  group.is_root = group.id.communicator == root_;
  if (group.is_root) {
    generation_ = group.id.epoch;
    processes_ = group.processes();
  }
  group.generation = generation_;
}

std::uint64_t CommTree::generation() {
  const std::lock_guard lock(mutex_);
  return generation_;
}

std::vector<std::shared_ptr<CommunicatorImpl>> CommTree::made_in(std::uint64_t first,
                                                                 std::uint64_t last) {
  auto impls = Registry::get().all();
  std::erase_if(impls, [&](const auto& impl) {
    const Group& group = impl->group();
    return group.tree.get() != this || group.generation < first || group.generation > last;
  });
  return impls;
}

void CommTree::interrupt(std::uint64_t generation, const Fault& fault) {
  std::unique_lock lock(mutex_);
  const std::vector<ProcessId> processes = processes_;
  lock.unlock();
  Bytes payload;
  put(payload, generation);
  append(payload, encode_fault(fault));
  on_oob_message(0, payload);
  ControlThread::get().send(processes, topic(), payload);
}

void CommTree::on_oob_message(ProcessId /*sender*/, ByteSpan payload) {
  Reader reader(payload);
  const auto generation = reader.get<std::uint64_t>();
  const Fault fault = decode_fault(reader.rest());
  for (const auto& impl : made_in(0, generation)) impl->take_interruption(fault);
}

}  // namespace closeranks::internal
