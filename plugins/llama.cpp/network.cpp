#include "network.hpp"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <string>

namespace ggml_closeranks {
namespace {

constexpr const char* kVariable = "CLOSERANKS_INTERFACE";

/// By descriptor. llama.cpp uses only IPv4.
std::map<int, in_addr> local_addresses_of_connections() {
  std::map<int, in_addr> addresses;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int descriptor = std::stoi(entry.path().filename());
    sockaddr_in address{};
    socklen_t length = sizeof address;
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    if (getpeername(descriptor, generic, &length) == 0 && address.sin_family == AF_INET &&
        getsockname(descriptor, generic, &length) == 0) {
      addresses[descriptor] = address.sin_addr;
    }
  }
  return addresses;
}

}  // namespace

void keep_to_the_servers_network() {
  static const char* const users_choice = std::getenv(kVariable);
  if (users_choice != nullptr && *users_choice != '\0') return;
  const std::map<int, in_addr> addresses = local_addresses_of_connections();
  if (addresses.empty()) return;
  // The connections between servers are opened after the client's, which may be on loopback.
  std::array<char, INET_ADDRSTRLEN> text{};
  inet_ntop(AF_INET, &addresses.rbegin()->second, text.data(), text.size());
  setenv(kVariable, text.data(), 1);
}

}  // namespace ggml_closeranks
