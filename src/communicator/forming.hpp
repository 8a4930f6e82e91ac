#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "communicator/engine.hpp"
#include "rendezvous/store.hpp"

// The ways in which a communicator comes to be. Each ends with a barrier.
namespace closeranks::internal {

/// All ranks of the job that the environment describes.
std::shared_ptr<Engine> join_job(Seconds timeout);

/// The ranks that share `store`, which must hold nothing of an earlier meeting.
std::shared_ptr<Engine> join_through(Store& store, int rank, std::vector<int> members,
                                     Seconds timeout);

/// As Communicator::split; null for a rank without a color.
std::shared_ptr<Engine> split(Engine& parent, std::optional<std::int64_t> color, std::int64_t key);

}  // namespace closeranks::internal
