#pragma once

#include <memory>
#include <vector>

#include "runtime/communicator_impl.hpp"

// What a program does about a fault. Each is as the Communicator's method of that name.
namespace closeranks::internal {

std::shared_ptr<Engine> shrink(Engine& old, const std::vector<int>& exclude);
void interrupt(Engine& engine);
bool agree(Engine& engine, bool flag);

}  // namespace closeranks::internal
