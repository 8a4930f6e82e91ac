#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "rendezvous/store/store.hpp"
#include "runtime/communicator_impl.hpp"

// The ways in which ranks that have no communicator yet get one. Each ends with a barrier. With a
// `parent`, the new communicator joins its tree.
namespace closeranks::internal {

/// As init(options).
std::shared_ptr<CommunicatorImpl> join_job(const Options& options);

/// As init(rank, size, all_gather, options).
std::shared_ptr<CommunicatorImpl> join_by_callback(int rank, int size, const AllGather& all_gather,
                                                   const Options& options);

/// The ranks that share `store`, which must hold nothing of an earlier init.
std::shared_ptr<CommunicatorImpl> join_through(Store& store, int rank,
                                               const std::vector<int>& members,
                                               const Options& options, CommunicatorImpl* parent);

/// What join_by_peer_infos() needs from this process. Valid while the caller holds a Services.
std::string own_peer_info_text();
/// The ranks whose peer infos are given, in that order. `name` must be new to these processes.
std::shared_ptr<CommunicatorImpl> join_by_peer_infos(const std::vector<std::string>& infos,
                                                     std::vector<int> members, std::uint64_t name,
                                                     const Options& options,
                                                     CommunicatorImpl* parent);

}  // namespace closeranks::internal
