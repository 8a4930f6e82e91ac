#pragma once

#include <algorithm>
#include <optional>
#include <stdexcept>

#include "base/text.hpp"
#include "closeranks/closeranks.h"
#include "closeranks/communicator.hpp"

struct closeranks_comm {  // NOLINT(readability-identifier-naming)
  closeranks::Communicator communicator{nullptr};
};

struct closeranks_work {  // NOLINT(readability-identifier-naming)
  closeranks::Work work;
};

namespace closeranks::internal {

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) throw std::invalid_argument(concat(name, " is NULL"));
  return *pointer;
}

inline Communicator& communicator_of(closeranks_comm* comm) {
  return required(comm, "comm").communicator;
}

inline std::optional<Seconds> timeout_unless_zero(double seconds) {
  return seconds == 0 ? std::nullopt : std::optional(Seconds(seconds));
}

/// A caller built with a newer header may pass a longer struct, if it leaves the new fields zero.
/// Once a struct here gains a field, its earlier sizes must be accepted too.
template <class Stamped>
Stamped read_stamped(const Stamped* given) {
  constexpr std::size_t kLongest = 1024;
  if (given == nullptr) return {};
  if (given->size < sizeof(Stamped) || given->size > kLongest) {
    throw std::invalid_argument(
        concat("the options' size is ", given->size, "; set it to their sizeof"));
  }
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  if (std::any_of(bytes + sizeof(Stamped), bytes + given->size, [](auto set) { return set; })) {
    throw std::invalid_argument(
        concat("the options set a field that closeranks ", closeranks_version(), " lacks"));
  }
  return *given;
}

}  // namespace closeranks::internal
