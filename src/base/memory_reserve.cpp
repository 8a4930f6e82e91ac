#include "base/memory_reserve.hpp"

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <new>
#include <thread>
#include <utility>

namespace closeranks::internal {
namespace {

// Where the address space is limited, malloc needs a mebibyte and a bit to grow by anything.
constexpr std::size_t kReservePartBytes = 2 << 20;

enum OnFailure : std::uint8_t { kAsTheProgramDoes, kReserveThenFail, kReserveThenWait, kFail };

constinit thread_local std::uint8_t on_failure = kAsTheProgramDoes;
std::array<std::atomic<void*>, 4> reserve_parts{};
std::atomic<std::new_handler> program_handler{nullptr};

bool free_one_part() {
  for (std::atomic<void*>& part : reserve_parts) {
    if (void* block = part.exchange(nullptr)) {
      ::operator delete(block);
      return true;
    }
  }
  return false;
}

bool refill_reserve() {
  for (std::atomic<void*>& part : reserve_parts) {
    if (part.load(std::memory_order_relaxed) != nullptr) continue;
    const std::uint8_t outer = std::exchange(on_failure, kFail);
    void* block = ::operator new(kReservePartBytes, std::nothrow);
    on_failure = outer;
    if (block == nullptr) return false;
    ::operator delete(part.exchange(block));
  }
  return true;
}

void handle_failed_allocation() {
  if (on_failure == kAsTheProgramDoes && program_handler.load() != nullptr)
    return program_handler.load()();
  if (on_failure == kAsTheProgramDoes || on_failure == kFail) throw std::bad_alloc();
  if (free_one_part()) return;
  if (on_failure == kReserveThenWait)
    return std::this_thread::sleep_for(std::chrono::milliseconds(1));
  refill_reserve();  // For the error path.
  throw std::bad_alloc();
}

}  // namespace

ReserveScope::ReserveScope(WhenEmpty when_empty)
    : outer_(std::exchange(on_failure,
                           when_empty == WhenEmpty::wait ? kReserveThenWait : kReserveThenFail)) {}

ReserveScope::~ReserveScope() { on_failure = outer_; }

void require_reserve() {
  [[maybe_unused]] static const bool installed = [] {
    program_handler = std::set_new_handler(handle_failed_allocation);
    return true;
  }();
  if (!refill_reserve()) throw std::bad_alloc();
}

void free_reserve() {
  while (free_one_part()) {
  }
}

}  // namespace closeranks::internal
