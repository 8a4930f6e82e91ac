#include "rendezvous/store/agent_protocol.hpp"

#include <cstring>

#include "base/hmac.hpp"
#include "base/text.hpp"
#include "rendezvous/store/entries.hpp"

namespace closeranks::internal {
namespace {

constexpr std::uint32_t kMagic = 0x3C85F7CE;
constexpr char kValidate = 0;
constexpr char kSet = 1;
constexpr char kCompareSet = 2;
constexpr char kDeleteKey = 8;
constexpr char kPing = 13;

std::string counted(std::string_view text) {
  return concat(bytes_of(std::uint64_t{text.size()}), text);
}

// The reply is the key's value afterwards, or `expected` if it has none. An empty `expected`
// matches an absent key.
AgentRequest compare_set(const std::string& key, std::string_view expected,
                         std::string_view wanted) {
  return {concat(kCompareSet, counted(key), counted(expected), counted(wanted)),
          AgentRequest::Reply::value};
}

}  // namespace

AgentRequest AgentRequest::greet() {
  return {concat(kValidate, bytes_of(kMagic), kPing, kEcho), Reply::echo};
}

AgentRequest AgentRequest::set(const std::string& key, const std::string& value) {
  return {concat(kSet, counted(key), counted(value)), Reply::none};
}

AgentRequest AgentRequest::set_if_absent(const std::string& key, const std::string& value) {
  return compare_set(key, "", value);
}

// The server's GET is only for keys that exist, and one can be erased just after a CHECK.
AgentRequest AgentRequest::peek(const std::string& key) {
  return compare_set(key, kAbsent, kAbsent);
}

AgentRequest AgentRequest::erase(const std::string& key) {
  return {concat(kDeleteKey, counted(key)), Reply::count};
}

std::optional<std::string> AgentReplyReader::next(AgentRequest::Reply expected) {
  std::size_t start = 0;
  std::uint64_t length = 0;
  if (expected == AgentRequest::Reply::echo) length = AgentRequest::kEcho.size();
  if (expected == AgentRequest::Reply::count) length = sizeof(std::int64_t);
  if (expected == AgentRequest::Reply::value) {
    start = sizeof length;
    if (buffer_.size() < start) return std::nullopt;
    std::memcpy(&length, buffer_.data(), sizeof length);
  }
  broken_ = broken_ || length > kLongestValue;
  if (broken_ || buffer_.size() < start + length) return std::nullopt;
  std::string reply = buffer_.substr(start, length);
  buffer_.erase(0, start + length);
  return reply;
}

}  // namespace closeranks::internal
