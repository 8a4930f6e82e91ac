#pragma once

#include <cstdint>
#include <string_view>

namespace closeranks::internal {

/// Every way to run a collective. select.cpp chooses one, and runner.cpp starts it.
enum class Algorithm : std::uint8_t {
  none,    ///< The call failed its check, or there has been no call.
  custom,  ///< A CustomCollective, such as dispatch.

  // On one host, through shared memory.
  fast_path,  ///< A small blocking call of one step, without a request or a coroutine.
  shm_barrier,
  shm_one_shot,  ///< all_reduce and reduce: each rank reduces the whole array.
  shm_two_shot,  ///< The same as a pipelined reduce-scatter and all-gather.
  shm_reduce_scatter,
  shm_broadcast,
  shm_all_gather,  ///< Also gather.
  shm_all_to_all,  ///< Also scatter.

  // Across hosts.
  bruck_barrier,            ///< Bruck's all-gather of the calls' headers, among the hosts' leaders.
  bruck_inline,             ///< Any small call, whose data goes inline with those headers.
  hierarchical_all_reduce,  ///< The reduce-scatter and the all-gather below, in rounds.
  hierarchical_reduce,      ///< A reduce-scatter in which the root owns everything.
  hierarchical_reduce_scatter,  ///< Within each host, and then from its proxies to the owners.
  hierarchical_all_gather,      ///< To one proxy on each host, and then within the host.
  tree_broadcast,               ///< Down a binary tree of hosts.
  chain_broadcast,              ///< Along a pipelined chain of hosts.
  direct_all_to_all,            ///< From rank to rank. Also gather and scatter.

  // With `wire=`, on any number of hosts: the algorithms just above, on 8-bit codes.
  compressed_all_reduce,
  compressed_reduce_scatter,
  compressed_all_gather,
  compressed_broadcast,
  compressed_chain_broadcast,
  compressed_all_to_all,
};

std::string_view name_of(Algorithm algorithm);

}  // namespace closeranks::internal
