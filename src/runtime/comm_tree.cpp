#include "runtime/comm_tree.hpp"

#include "control/fault_message.hpp"
#include "runtime/communicator_impl.hpp"

namespace closeranks::internal {

std::shared_ptr<CommTree> CommTree::found(std::uint64_t root) {
  // Made apart from its count, which the control thread's weak pointer keeps.
  std::shared_ptr<CommTree> tree = std::make_unique<CommTree>();
  tree->root_ = root;
  ControlThread::get().subscribe(tree->topic(), tree);
  return tree;
}

void CommTree::adopt(const std::shared_ptr<CommunicatorImpl>& impl) {
  const Group& group = impl->group();
  const std::lock_guard lock(mutex_);
  if (is_root(group)) {
    generation_ = group.id.epoch;
    processes_ = group.processes();
  }
  children_[impl->serial_number()] = {impl, generation_};
}

void CommTree::disown(const CommunicatorImpl& impl) {
  const std::lock_guard lock(mutex_);
  children_.erase(impl.serial_number());
}

std::vector<std::shared_ptr<CommunicatorImpl>> CommTree::living(std::uint64_t oldest,
                                                                std::uint64_t youngest) {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<CommunicatorImpl>> impls;
  for (const auto& [number, child] : children_) {
    if (child.generation < oldest || child.generation > youngest) continue;
    if (auto impl = child.impl.lock()) impls.push_back(std::move(impl));
  }
  return impls;
}

std::optional<Fault> CommTree::first_fault() {
  std::unique_lock lock(mutex_);
  const std::uint64_t generation = generation_;
  lock.unlock();
  for (const auto& impl : living(generation, generation)) {
    if (!impl->closed() && !impl->interrupted() && impl->error_state().broken())
      return impl->error_state().fault();
  }
  return std::nullopt;
}

std::uint64_t CommTree::generation_of(const CommunicatorImpl* impl) {
  const std::lock_guard lock(mutex_);
  const auto found = impl == nullptr ? children_.end() : children_.find(impl->serial_number());
  return found == children_.end() ? generation_ : found->second.generation;
}

void CommTree::break_up(std::uint64_t generation, const Fault& fault) {
  for (const auto& impl : living(0, generation)) impl->take_interruption(fault);
}

void CommTree::interrupt(std::uint64_t generation, const Fault& fault) {
  std::unique_lock lock(mutex_);
  const std::vector<ProcessId> processes = processes_;
  lock.unlock();
  break_up(generation, fault);
  Bytes payload;
  put(payload, generation);
  append(payload, encode_fault(fault));
  ControlThread::get().send(processes, topic(), payload);
}

void CommTree::on_oob_message(ProcessId /*sender*/, ByteSpan payload) {
  Reader reader(payload);
  const auto generation = reader.get<std::uint64_t>();
  break_up(generation, decode_fault(reader.rest()));
}

}  // namespace closeranks::internal
