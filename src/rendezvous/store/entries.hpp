#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

namespace closeranks::internal {

struct Entry {
  std::string key;
  std::string value;
};

inline constexpr std::size_t kLongestKey = 256;
inline constexpr std::size_t kLongestValue = 4096;
inline constexpr std::size_t kMostKeys = std::size_t{1} << 17;
inline constexpr std::size_t kMostStoredBytes = std::size_t{128} << 20;

/// The two lengths, 16 bits each and low byte first, then the key and the value.
std::string encode(const Entry& entry);

/// Cuts a byte stream into entries.
class EntryReader {
 public:
  void feed(std::string_view bytes) { buffer_ += bytes; }
  std::optional<Entry> next();
  /// The peer sent a length over the limit.
  bool broken() const { return broken_; }

 private:
  std::string buffer_;
  bool broken_ = false;
};

/// Entries in the order of their arrival. A key's first value stands.
class EntryLog {
 public:
  /// False if the log is full.
  bool add(const Entry& entry);
  std::optional<std::string> find(const std::string& key) const;
  std::string_view encoded() const { return encoded_; }

 private:
  struct Extent {
    std::size_t offset;
    std::size_t length;
  };

  std::unordered_map<std::string, Extent> values_;
  std::string encoded_;
};

}  // namespace closeranks::internal
