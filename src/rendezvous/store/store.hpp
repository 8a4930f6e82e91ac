#pragma once

#include <optional>
#include <string>

namespace closeranks::internal {

/// A store that can tell sets this key when the rank whose last key was `key` has gone.
inline std::string gone_after(const std::string& key) { return "gone/" + key; }

/// A rank that gives up joining, for a cause of its own, sets this key to say so.
inline constexpr const char* kFailureKey = "failure";

/// Where the ranks of a new communicator leave word for each other. It is needed only to join.
class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Does not wait for the key.
  virtual std::optional<std::string> get(const std::string& key) = 0;
  /// Whether the rank that served the store has gone. Keys that get() has found stay readable.
  virtual bool lost() const { return false; }
};

}  // namespace closeranks::internal
