#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "base/handles.hpp"

namespace closeranks::internal {

struct Entry {
  std::string key;
  std::string value;
};

inline constexpr std::size_t kLongestKey = 256;
inline constexpr std::size_t kLongestValue = 4096;

/// The two lengths, 16 bits each and low byte first, then the key and the value.
std::string encode(const Entry& entry);

/// Cuts a byte stream into entries.
class EntryReader {
 public:
  /// Takes what has arrived, up to a bound. False if nothing had.
  bool pull(const Fd& socket);
  void feed(std::string_view bytes) { buffer_ += bytes; }
  std::optional<Entry> next();
  /// The peer hung up or sent a length over the limit.
  bool ended() const { return ended_; }

 private:
  std::string buffer_;
  bool ended_ = false;
};

}  // namespace closeranks::internal
