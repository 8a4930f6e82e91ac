#include "runtime/comm_tree.hpp"

#include "control/fault_message.hpp"
#include "runtime/communicator_impl.hpp"

namespace closeranks::internal {

std::shared_ptr<Family> Family::found(std::uint64_t root) {
  // Made apart from its count, which the envoy's weak pointer keeps.
  std::shared_ptr<Family> family = std::make_unique<Family>();
  family->root_ = root;
  Envoy::get().subscribe(family->topic(), family);
  return family;
}

void Family::adopt(const std::shared_ptr<Engine>& engine) {
  const Roster& roster = engine->roster();
  const std::lock_guard lock(mutex_);
  if (is_root(roster)) {
    generation_ = roster.id.epoch;
    processes_ = roster.processes();
  }
  children_[engine->serial_number()] = {engine, generation_};
}

void Family::disown(const Engine& engine) {
  const std::lock_guard lock(mutex_);
  children_.erase(engine.serial_number());
}

std::vector<std::shared_ptr<Engine>> Family::living(std::uint64_t oldest, std::uint64_t youngest) {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Engine>> engines;
  for (const auto& [number, child] : children_) {
    if (child.generation < oldest || child.generation > youngest) continue;
    if (auto engine = child.engine.lock()) engines.push_back(std::move(engine));
  }
  return engines;
}

std::optional<Fault> Family::first_fault() {
  std::unique_lock lock(mutex_);
  const std::uint64_t generation = generation_;
  lock.unlock();
  for (const auto& engine : living(generation, generation)) {
    if (!engine->closed() && !engine->interrupted() && engine->health().broken())
      return engine->health().fault();
  }
  return std::nullopt;
}

std::uint64_t Family::generation_of(const Engine* engine) {
  const std::lock_guard lock(mutex_);
  const auto found = engine == nullptr ? children_.end() : children_.find(engine->serial_number());
  return found == children_.end() ? generation_ : found->second.generation;
}

void Family::break_up(std::uint64_t generation, const Fault& fault) {
  for (const auto& engine : living(0, generation)) engine->take_interruption(fault);
}

void Family::interrupt(std::uint64_t generation, const Fault& fault) {
  std::unique_lock lock(mutex_);
  const std::vector<ProcessId> processes = processes_;
  lock.unlock();
  break_up(generation, fault);
  Bytes parcel;
  put(parcel, generation);
  append(parcel, encode_fault(fault));
  Envoy::get().send(processes, topic(), parcel);
}

void Family::take_parcel(ProcessId /*sender*/, ByteSpan parcel) {
  Reader reader(parcel);
  const auto generation = reader.get<std::uint64_t>();
  break_up(generation, decode_fault(reader.rest()));
}

}  // namespace closeranks::internal
