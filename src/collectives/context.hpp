#pragma once

#include <any>
#include <coroutine>
#include <cstddef>
#include <list>
#include <vector>

#include "collectives/algorithm.hpp"
#include "collectives/buffers.hpp"
#include "collectives/check/signature.hpp"
#include "collectives/multihost/net_transfers.hpp"
#include "collectives/shm/copy_engine.hpp"
#include "collectives/task.hpp"
#include "collectives/topology.hpp"
#include "transport/shm/slots.hpp"

namespace closeranks::internal {

/// What an algorithm sees: the running call, the ranks, and the transports. The CollectiveRunner
/// that derives from it fills it in.
class CollectiveContext : public FrameCache {
 public:
  const Topology& topology() const { return topology_; }
  bool spans_hosts() const { return spans_hosts_; }
  int rank() const { return rank_; }
  int size() const { return size_; }
  int member(int rank) const { return members_[rank]; }
  Isa isa() const { return isa_; }
  Slots& slots() const { return slots_; }
  NetTransfers& net() const { return net_; }
  CopyEngine& copy_engine() { return copy_engine_; }

  /// Of the running call, or else of the last one. Across hosts it is `none` until after the check.
  Algorithm algorithm() const { return algorithm_; }
  void set_algorithm(Algorithm algorithm) { algorithm_ = algorithm; }
  /// Counts from 1. On one host it differs among ranks, as the FastPath does not count.
  std::uint64_t call_number() const { return call_number_; }
  const ValidatedCall& validated() const { return *validated_; }
  const Call& call() const { return validated_->call; }
  bool rejected() const { return !validated_->rejection.empty(); }
  Buffers& buffers() { return buffers_; }
  const std::vector<Region>& inputs() const { return buffers_.inputs(); }
  const std::vector<Region>& outputs() const { return buffers_.outputs(); }
  /// On one host: Signature::aux of any rank. The other ranks' are known after the check.
  std::uint64_t aux(int rank) const { return aux_[rank]; }
  /// After the check: the largest of all ranks'. Unless the call reduces, that is the longest
  /// piece.
  std::uint64_t largest_aux() const { return largest_aux_; }

  /// The one `State` that is kept from call to call, for an algorithm that wants to reuse memory.
  template <class State>
  State& kept() {
    for (std::any& each : kept_) {
      if (State* state = std::any_cast<State>(&each)) return *state;
    }
    return *std::any_cast<State>(&kept_.emplace_back(State{}));
  }
  /// Scratch memory that is kept in that way, one block for each `Use`. Growing it moves it.
  template <class Use = void>
  std::byte* scratch(std::size_t bytes) {
    struct Block {
      Bytes memory;
    };
    Bytes& memory = kept<Block>().memory;
    if (memory.size() < bytes) memory = Bytes(bytes);
    return memory.data();
  }

  struct Step : std::suspend_always {
    bool await_ready() const { return alone; }
    bool alone;
  };
  /// To be awaited: publishes this rank's slot, and goes on when all ranks of its host have.
  Step step() {
    const Signature& signature = validated_->signature;
    return step_with(signature.digest, signature.checksum, signature.aux);
  }
  Step step_with(std::uint64_t first, std::uint64_t second = 0, std::uint64_t third = 0) {
    slots_.publish({first, second, third});
    return {{}, spans_hosts_ && slots_.size() == 1};
  }

 private:
  friend class CollectiveRunner;

  CollectiveContext(Slots& slots, NetTransfers& net, const Topology& topology,
                    const std::vector<int>& members, Isa isa)
      : slots_(slots),
        net_(net),
        topology_(topology),
        members_(members),
        rank_(topology.rank()),
        size_(topology.size()),
        spans_hosts_(topology.hosts() > 1),
        isa_(isa),
        buffers_(rank_, size_),
        aux_(size_) {}

  Slots& slots_;
  NetTransfers& net_;
  const Topology& topology_;
  const std::vector<int>& members_;
  int rank_;
  int size_;
  bool spans_hosts_;
  Isa isa_;
  Algorithm algorithm_ = Algorithm::none;
  const ValidatedCall* validated_ = nullptr;
  std::uint64_t call_number_ = 0;
  Buffers buffers_;
  std::vector<std::uint64_t> aux_;
  std::uint64_t largest_aux_ = 0;
  CopyEngine copy_engine_;
  std::list<std::any> kept_;
};

}  // namespace closeranks::internal
