#pragma once

#include <functional>
#include <string>

namespace closeranks::internal {

/// " (the limit is N; raise it with ...)" if `error`, an errno, is a lack of descriptors.
std::string descriptor_advice(int error);

/// The same if few descriptors are left: for the failures of a library that gives no errno.
std::string descriptor_advice_if_scarce();

/// For a call that has failed with `error` and cannot throw. True if that is a lack of descriptors,
/// which is then counted.
bool note_if_out_of_descriptors(int error);
unsigned descriptor_shortages();

/// For the Waiter of a wait for new connections: throws once a shortage has been noted since.
std::function<void()> watch_descriptors();

}  // namespace closeranks::internal
