#include "rendezvous/entries.hpp"

#include <sys/socket.h>

#include <array>
#include <cerrno>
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

bool EntryReader::pull(const Fd& socket) {
  if (ended_) return false;
  std::array<char, 8192> bytes{};
  const ssize_t length = recv(socket.get(), bytes.data(), bytes.size(), 0);
  if (length > 0) feed({bytes.data(), static_cast<std::size_t>(length)});
  ended_ = length == 0 || (length < 0 && errno != EAGAIN && errno != EINTR);
  return length > 0;
}

std::optional<Entry> EntryReader::next() {
  if (buffer_.size() < kLengthsBytes) return std::nullopt;
  const std::size_t key = length_at(buffer_, 0);
  const std::size_t value = length_at(buffer_, 2);
  if (key > kLongestKey || value > kLongestValue) {
    ended_ = true;
    return std::nullopt;
  }
  if (buffer_.size() < kLengthsBytes + key + value) return std::nullopt;
  Entry entry{buffer_.substr(kLengthsBytes, key), buffer_.substr(kLengthsBytes + key, value)};
  buffer_.erase(0, kLengthsBytes + key + value);
  return entry;
}

}  // namespace closeranks::internal
