#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "collectives/task.hpp"

namespace closeranks::internal {

class CollectiveContext;

/// A collective that a higher layer defines. It owns its arguments, which it has validated.
class CustomCollective {
 public:
  virtual ~CustomCollective() = default;

  /// What all ranks must agree on, as a digest and as text by name.
  virtual std::uint64_t digest() const = 0;
  virtual std::map<std::string, std::string> fields() const = 0;
  /// A number that may differ. run() gets the largest of all ranks'.
  virtual std::uint64_t aux() const { return 0; }

  /// After the check. What follows its last step must need no other rank.
  virtual Task run(CollectiveContext& context, std::uint64_t largest_aux) = 0;
};

}  // namespace closeranks::internal
