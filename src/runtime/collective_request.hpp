#pragma once

#include "collectives/check/signature.hpp"
#include "runtime/progress_queue.hpp"

namespace closeranks::internal {

struct CollectiveRequest : Request {
  explicit CollectiveRequest(Call&& call) : validated{std::move(call)} {}

  ValidatedCall validated;
  Deadline deadline;             ///< Set if the call has a timeout of its own.
  bool continues_batch = false;  ///< If so, the call succeeds or fails with the request before.
  CollectiveRequest* next = nullptr;
};

}  // namespace closeranks::internal
