#pragma once

#include <exception>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

#include "collectives/context.hpp"

// How all ranks give up a call together, when one of them finds during the call that it cannot go
// on. The communicator still works afterwards.
namespace closeranks::internal {

/// Runs prepare(), and returns what it threw for a bad argument or for lack of memory.
template <class Prepare>
std::exception_ptr failure_of(Prepare&& prepare) {
  try {
    prepare();
  } catch (const std::invalid_argument&) {
    return std::current_exception();
  } catch (const std::bad_alloc&) {
    return std::current_exception();
  }
  return nullptr;
}

std::string out_of_memory_text(Collective collective, const std::vector<int>& ranks);

/// Takes what failure_of() gave on this rank, and leaves the error that it must raise for all
/// ranks' failures, if there are any. It takes a step, and across hosts an all-gather.
Task exchange_failures(CollectiveContext& context, std::exception_ptr& failure);

}  // namespace closeranks::internal
