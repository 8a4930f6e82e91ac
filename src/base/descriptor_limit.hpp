#pragma once

#include <string>

namespace closeranks::internal {

/// " (the limit is N; raise it with ...)" if `error`, an errno, is a lack of descriptors.
std::string descriptor_advice(int error);

/// The same if few descriptors are left: for the failures of a library that gives no errno.
std::string descriptor_advice_if_scarce();

/// For a call that has failed with `error` and does not throw. A lack of descriptors gets a warning
/// on stderr, once, and ends any Patience that is waiting. True if it was one.
bool note_if_out_of_descriptors(int error);

}  // namespace closeranks::internal
