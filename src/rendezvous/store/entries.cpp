#include "rendezvous/store/entries.hpp"

#include <stdexcept>

#include "base/text.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kLengthsBytes = 4;

std::size_t length_at(const std::string& bytes, std::size_t offset) {
  return static_cast<unsigned char>(bytes[offset]) |
         static_cast<std::size_t>(static_cast<unsigned char>(bytes[offset + 1])) << 8;
}

}  // namespace

std::string encode(const Entry& entry) {
  if (entry.key.size() > kLongestKey || entry.value.size() > kLongestValue) {
    throw std::invalid_argument(concat("the store takes keys of up to ", kLongestKey,
                                       " bytes and values of up to ", kLongestValue));
  }
  std::string bytes;
  for (const std::size_t length : {entry.key.size(), entry.value.size()}) {
    bytes += {static_cast<char>(length & 0xff), static_cast<char>(length >> 8)};
  }
  return bytes + entry.key + entry.value;
}

std::optional<Entry> EntryReader::next() {
  if (buffer_.size() < kLengthsBytes) return std::nullopt;
  const std::size_t key = length_at(buffer_, 0);
  const std::size_t value = length_at(buffer_, 2);
  if (key > kLongestKey || value > kLongestValue) {
    broken_ = true;
    return std::nullopt;
  }
  if (buffer_.size() < kLengthsBytes + key + value) return std::nullopt;
  Entry entry{buffer_.substr(kLengthsBytes, key), buffer_.substr(kLengthsBytes + key, value)};
  buffer_.erase(0, kLengthsBytes + key + value);
  return entry;
}

bool EntryLog::add(const Entry& entry) {
  if (values_.contains(entry.key)) return true;
  const std::string bytes = encode(entry);
  if (values_.size() == kMostKeys || encoded_.size() + bytes.size() > kMostStoredBytes)
    return false;
  encoded_ += bytes;
  values_[entry.key] = {encoded_.size() - entry.value.size(), entry.value.size()};
  return true;
}

std::optional<std::string> EntryLog::find(const std::string& key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return std::nullopt;
  return encoded_.substr(found->second.offset, found->second.length);
}

}  // namespace closeranks::internal
