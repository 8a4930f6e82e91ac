#pragma once

#include <optional>
#include <string>

namespace closeranks::internal {

/// The key that a SocketStore sets when the rank whose last key was `key` has disconnected.
inline std::string gone_after(const std::string& key) { return "gone/" + key; }

/// A rank whose init fails for a cause of its own sets this key to its rank and the cause.
inline constexpr const char* kFailureKey = "failure";

/// A key-value store that the ranks of a new communicator share. Only init uses it.
class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Does not wait for the key.
  virtual std::optional<std::string> get(const std::string& key) = 0;
  /// Whether the rank that served the store has gone. Keys that get() has found stay readable.
  virtual bool lost() const { return false; }
  /// For a caller that waits for keys: connects again if the connection has broken. Throws Error if
  /// the outage outlasts the heartbeat limit.
  virtual void keep_connected() {}
  /// Whether the store sends every entry to every rank, so that get() makes no request.
  virtual bool mirrored() const { return false; }
};

}  // namespace closeranks::internal
