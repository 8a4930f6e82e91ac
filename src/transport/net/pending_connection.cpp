#include "transport/net/pending_connection.hpp"

#include <sys/socket.h>

#include <cerrno>

#include "base/socket/tcp.hpp"
#include "transport/net/stream.hpp"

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

PendingConnection::PendingConnection(Fd socket, Handshake handshake, bool connected)
    : socket(std::move(socket)), handshake(std::move(handshake)), connected(connected) {
  close_by_reset(this->socket, true);
}

Fd PendingConnection::release() {
  close_by_reset(socket, false);
  return std::move(socket);
}

void PendingConnection::advance() {
  if (!connected) {
    error = connection_error(socket);
    connected = error == 0;
  } else if (std::string bytes(handshake.wanted(), '\0'); !bytes.empty()) {
    const ssize_t got = recv(socket.get(), bytes.data(), bytes.size(), 0);
    if (got > 0) handshake.feed({bytes.data(), static_cast<std::size_t>(got)});
    if (got == 0 || (got < 0 && errno != EAGAIN)) error = got == 0 ? ECONNRESET : errno;
  }
  if (!failed()) send_output(*this);
}

void PendingConnection::answer(std::uint64_t number, Handshake::Decision decision) {
  handshake.answer(number, decision);
  send_output(*this);
}

std::string PendingConnection::failure() const {
  if (error != 0) return describe_errno(error);
  return "it does not hold the job's secret; is CLOSERANKS_JOB the same on all hosts?";
}

}  // namespace closeranks::internal
