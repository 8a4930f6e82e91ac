#include "collectives/select.hpp"

#include <algorithm>
#include <stdexcept>

#include "collectives/tuning.hpp"

namespace closeranks::internal {
namespace {

/// A collective's algorithm in each setting.
struct Candidates {
  Algorithm one_host;
  Algorithm across_hosts;  ///< Unless the call goes inline.
  Algorithm compressed = Algorithm::none;
};

std::size_t bytes_of(const Pieces& side) { return side.whole().count() * side.whole().item_size(); }

Algorithm reduction_on_one_host(const Call& call, int ranks) {
  const bool small = bytes_of(call.input) <= tuning::one_shot_limit(ranks);
  return small ? Algorithm::shm_one_shot : Algorithm::shm_two_shot;
}

Candidates candidates_for(const Call& call, const Topology& topology) {
  using enum Algorithm;
  switch (call.collective) {
    case Collective::all_reduce:
      return {reduction_on_one_host(call, topology.size()), hierarchical_all_reduce,
              compressed_all_reduce};
    case Collective::reduce:
      return {reduction_on_one_host(call, topology.size()), hierarchical_reduce};
    case Collective::reduce_scatter:
      return {shm_reduce_scatter, hierarchical_reduce_scatter, compressed_reduce_scatter};
    case Collective::broadcast: {
      const std::size_t bytes = bytes_of(call.output);
      // On two hosts a chain is a tree.
      const bool chain =
          topology.hosts() > 2 && bytes >= topology.hosts() * tuning::kChainBytesPerHost;
      return {shm_broadcast, chain ? chain_broadcast : tree_broadcast,
              chain ? compressed_chain_broadcast : compressed_broadcast};
    }
    case Collective::all_gather:
    case Collective::split:
    case Collective::agree:
    case Collective::grow:
    case Collective::rebalance:
      return {shm_all_gather, hierarchical_all_gather, compressed_all_gather};
    case Collective::gather:
      return {shm_all_gather, direct_all_to_all};
    case Collective::scatter:
      return {shm_all_to_all, direct_all_to_all};
    case Collective::all_to_all:
      return {shm_all_to_all, direct_all_to_all, compressed_all_to_all};
    case Collective::barrier:
    case Collective::init:
    case Collective::dispatch:
    case Collective::combine:
      break;
  }
  return {shm_barrier, bruck_barrier};
}

}  // namespace

Algorithm select_algorithm(const Call& call, const Topology& topology, bool all_inline) {
  if (call.custom) return Algorithm::custom;
  const Candidates candidates = candidates_for(call, topology);
  if (call.wire != Wire::none) {
    if (candidates.compressed != Algorithm::none) return candidates.compressed;
    throw std::logic_error("the collective has no algorithm for a wire format");
  }
  if (topology.hosts() == 1) return candidates.one_host;
  const bool has_data = call.traits().input != Form::none;
  return all_inline && has_data ? Algorithm::bruck_inline : candidates.across_hosts;
}

bool fits_inline(const Call& call, std::size_t own_bytes, std::size_t all_bytes) {
  const bool only_root_sends = call.traits().root_side == RootSide::input;
  return own_bytes <= tuning::kLargestInlinePayload &&
         (only_root_sends || all_bytes <= tuning::kAllInlinePayloads);
}

// Peers may be on the slow path, so a call qualifies only if its algorithm there takes one step.
std::size_t fast_path_limit(Collective collective, int ranks) {
  switch (collective) {
    case Collective::all_reduce:
      return std::min(tuning::kLargestFastPath, tuning::one_shot_limit(ranks));
    case Collective::broadcast:
    case Collective::reduce_scatter:
    case Collective::all_gather:
    case Collective::all_to_all:
      return tuning::kLargestFastPath;
    default:
      return 0;
  }
}

}  // namespace closeranks::internal
