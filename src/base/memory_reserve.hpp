#pragma once

#include <cstdint>

// The state machines, queues and error paths all allocate a little, and cannot stop halfway. So
// the library holds some memory that it never touches, and a std::new_handler frees a part when
// one of the library's own allocations fails. New calls are refused until the reserve is whole
// again, which leaves the rest for the work in flight.
namespace closeranks::internal {

/// Lets this thread's allocations draw on the reserve, for as long as it lives.
class ReserveScope {
 public:
  enum class WhenEmpty : std::uint8_t {
    fail,  ///< Throw std::bad_alloc, as for a buffer that is larger than the reserve.
    wait,  ///< Try again until memory is free: for a service thread, which has nobody to throw to.
  };

  explicit ReserveScope(WhenEmpty when_empty = WhenEmpty::fail);
  ReserveScope(const ReserveScope&) = delete;
  ReserveScope& operator=(const ReserveScope&) = delete;
  ~ReserveScope();

 private:
  std::uint8_t outer_;
};

/// Makes the reserve whole, or throws std::bad_alloc.
void require_reserve();
void free_reserve();

}  // namespace closeranks::internal
