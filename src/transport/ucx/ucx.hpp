#pragma once

#include <memory>

#include "base/handles.hpp"
#include "transport/net/stream.hpp"

namespace closeranks::internal {

/// Whether UCX can be loaded and this host has a device for RDMA. Without such a device it costs
/// next to nothing and loads nothing.
bool ucx_has_rdma();

/// Loads and starts UCX for this process, or throws closeranks::Error saying why it cannot.
void start_ucx();

/// Only after start_ucx(). `socket` is connected to a peer that has proved who it is and that makes
/// the same call. The two streams set themselves up over it as they are used.
std::unique_ptr<Stream> make_ucx_stream(Fd socket);

}  // namespace closeranks::internal
