#pragma once

#include <cstddef>

// Makes this process run short of something at the n-th time that any of its threads asks for it.
namespace closeranks::testing {

enum class Shortage {
  one_allocation,  ///< Only that allocation fails.
  memory,          ///< The heap cannot grow beyond its size at that moment.
  address_space,   ///< mmap() fails from then on.
  threads,
  descriptors,  ///< The table really fills up, so the kernel itself refuses.
};

/// `n` counts from 1.
void arm_shortage(Shortage shortage, long n);
/// As a program would free something after an error. A shortage that has yet to begin stays armed.
void end_shortage();
/// Ends the shortage or calls it off. True if it had begun.
bool disarm_shortage();

/// What operator new has given out and not got back.
std::size_t live_heap_bytes();

}  // namespace closeranks::testing
