#pragma once

#include <memory>

#include "transport/net/network.hpp"
#include "transport/shm/endpoint.hpp"

// The link fuzzer has its own Endpoint::start() and Network::get(), which start no thread and open
// no socket. So one thread can play the ranks of several hosts.
namespace closeranks::internal {

/// What Network::get() returns.
inline Network* current_network = nullptr;
/// Stands for every process on a host, once Endpoint::start() has been called.
inline std::shared_ptr<Peer> any_neighbour;

}  // namespace closeranks::internal
