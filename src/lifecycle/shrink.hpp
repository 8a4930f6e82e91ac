#pragma once

#include <memory>
#include <vector>

#include "runtime/communicator_impl.hpp"

// What a program does about a fault. Each is as the Communicator's method of that name.
namespace closeranks::internal {

std::shared_ptr<CommunicatorImpl> shrink(CommunicatorImpl& old, const std::vector<int>& exclude);
void interrupt(CommunicatorImpl& impl);
bool agree(CommunicatorImpl& impl, bool flag);

}  // namespace closeranks::internal
