#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// The part of the wire protocol of torch's TCPStore that we need. Numbers are in host order.
namespace closeranks::internal {

struct AgentRequest {
  enum class Reply : std::uint8_t { none, echo, count, value };

  std::string bytes;
  Reply reply;

  /// The reply is kEcho.
  static AgentRequest greet();
  static AgentRequest set(const std::string& key, const std::string& value);
  /// Sets the key only if it is absent.
  static AgentRequest set_if_absent(const std::string& key, const std::string& value);
  /// The reply is the key's value, or kAbsent.
  static AgentRequest peek(const std::string& key);
  static AgentRequest erase(const std::string& key);

  static constexpr std::string_view kEcho = "ping";
  static constexpr std::string_view kAbsent = "closeranks: this key has no value";
};

/// Cuts the server's byte stream into replies.
class AgentReplyReader {
 public:
  void feed(std::string_view bytes) { buffer_ += bytes; }
  std::optional<std::string> next(AgentRequest::Reply expected);
  /// The server sent a length over the limit.
  bool broken() const { return broken_; }

 private:
  std::string buffer_;
  bool broken_ = false;
};

}  // namespace closeranks::internal
