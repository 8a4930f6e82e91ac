#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "rendezvous/store/store.hpp"
#include "runtime/communicator_impl.hpp"

// The ways in which ranks that have no communicator yet get one. Each ends with a barrier. With a
// `parent`, the new communicator joins its family.
namespace closeranks::internal {

/// As init().
std::shared_ptr<Engine> join_job(const Options& options);

/// The ranks that share `store`, which must hold nothing of an earlier meeting.
std::shared_ptr<Engine> join_through(Store& store, int rank, const std::vector<int>& members,
                                     const Options& options, Engine* parent);

/// What join_by_cards() needs from this process.
std::string own_card_text();
/// The ranks whose cards are given, in that order. `name` must be new to these processes.
std::shared_ptr<Engine> join_by_cards(const std::vector<std::string>& cards,
                                      std::vector<int> members, std::uint64_t name,
                                      const Options& options, Engine* parent);

}  // namespace closeranks::internal
