#pragma once

#include "collectives/multihost/leader_all_gather.hpp"

namespace closeranks::internal {

/// What the check across hosts tells every rank.
struct Headers {
  bool agree = false;
  bool all_inline = false;        ///< If so, `payloads` holds every rank's input.
  std::uint64_t largest_aux = 0;  ///< Of Signature::aux.
  std::uint64_t largest_aux_on_host = 0;
  Bytes own_blob;  ///< `payloads` may point into it.
  HostBlobs payloads;
};

/// The check across hosts: a step on each host, and an all-gather of what the hosts found.
Task exchange_headers(CollectiveContext& context, Headers& headers);

}  // namespace closeranks::internal
