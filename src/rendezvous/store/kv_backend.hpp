#pragma once

#include <optional>
#include <string>

namespace closeranks::internal {

/// Keys and values in a place that outlives the ranks, and so may hold those of an earlier job.
class KvBackend {
 public:
  virtual ~KvBackend() = default;

  /// Replaces the key's value.
  virtual void post(const std::string& key, const std::string& value) = 0;
  /// Leaves alone a key that has a value. It may do nothing after clear().
  virtual void post_first(const std::string& key, const std::string& value) = 0;
  virtual std::optional<std::string> read(const std::string& key) = 0;
  virtual void erase(const std::string& key) = 0;
  /// Removes every key, on a board that would otherwise keep them after the job.
  virtual void clear() {}
};

}  // namespace closeranks::internal
