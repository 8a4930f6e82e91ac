#include "transport/net/pending_connection.hpp"

#include <sys/socket.h>

#include <cerrno>
#include <system_error>

#include "base/socket/tcp.hpp"

namespace closeranks::internal {
namespace {

// A message is a few dozen bytes into an empty buffer, so it goes whole or not at all.
void send_output(PendingConnection& connection) {
  const std::string output = connection.handshake.take_output();
  if (output.empty()) return;
  if (send(connection.socket.get(), output.data(), output.size(), MSG_NOSIGNAL) !=
      std::ssize(output)) {
    connection.error = ECONNRESET;
  }
}

}  // namespace

void PendingConnection::advance() {
  if (!connected) {
    error = connection_error(socket);
    connected = error == 0;
  } else if (std::string bytes(handshake.wanted(), '\0'); !bytes.empty()) {
    const ssize_t got = recv(socket.get(), bytes.data(), bytes.size(), 0);
    if (got > 0) handshake.feed({bytes.data(), static_cast<std::size_t>(got)});
    if (got == 0 || (got < 0 && errno != EAGAIN)) error = ECONNRESET;
  }
  if (!failed()) send_output(*this);
}

void PendingConnection::answer(bool take) {
  handshake.answer(take);
  send_output(*this);
}

std::string PendingConnection::failure() const {
  if (error != 0) return std::generic_category().message(error);
  return "it does not hold the job's secret; is CLOSERANKS_JOB the same on all hosts?";
}

}  // namespace closeranks::internal
