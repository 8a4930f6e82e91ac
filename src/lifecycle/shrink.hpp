#pragma once

#include <memory>
#include <vector>

#include "runtime/communicator_impl.hpp"

// Recovery from a fault. Each function is the Communicator's method of the same name.
namespace closeranks::internal {

std::shared_ptr<CommunicatorImpl> shrink(CommunicatorImpl& old, const std::vector<int>& exclude);
void interrupt(CommunicatorImpl& impl);
bool agree(CommunicatorImpl& impl, bool flag);

}  // namespace closeranks::internal
