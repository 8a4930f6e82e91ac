#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "platform/identity.hpp"

// The transports of signed join requests, each with a client and a server.
namespace closeranks::internal {

/// A flood must not keep a member from its work.
inline constexpr std::size_t kMostRequestsAtOnce = 4096;

class JoinClient {
 public:
  virtual ~JoinClient() = default;
  virtual void send_request(const std::string& signed_bytes) = 0;
};

class JoinServer {
 public:
  virtual ~JoinServer() = default;
  /// Appends what has come, unchecked.
  virtual void collect(std::vector<std::string>& signed_bytes) = 0;
};

std::unique_ptr<JoinClient> unix_join_client(const JobAddress& job);
std::unique_ptr<JoinServer> unix_join_server(const JobAddress& job);

std::unique_ptr<JoinClient> udp_join_client(const JobAddress& job);
std::unique_ptr<JoinServer> udp_join_server(const JobAddress& job);

std::unique_ptr<JoinClient> directory_join_client(const JobAddress& job);
std::unique_ptr<JoinServer> directory_join_server(const JobAddress& job);

}  // namespace closeranks::internal
