#include "rendezvous/job_store.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/hash.hpp"
#include "base/text.hpp"
#include "base/unix_socket.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {

JobStore::JobStore(const Identity& identity, const Patience& patience) : patience_(patience) {
  const std::string name = concat("closeranks/job/", geteuid(), "/", hash_text(identity.job));
  if (identity.rank == 0) {
    Fd listener = listen_on(name, SOCK_STREAM);
    if (!listener) {
      throw Error(
          "init: another process is rank 0 of a job with this MASTER_PORT and CLOSERANKS_JOB");
    }
    server_.emplace(std::move(listener), identity.job);
  }
  while (!(socket_ = dial(name, SOCK_STREAM).socket)) {
    if (!patience.pause()) {
      throw Timeout(
          concat("init timed out after ", patience.timeout().count(), " s waiting for rank 0"),
          {0});
    }
  }
  set("", identity.job);
}

void JobStore::set(const std::string& key, const std::string& value) {
  const std::string bytes = encode({key, value});
  for (std::string_view rest = bytes; !rest.empty();) {
    const ssize_t sent = send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      rest.remove_prefix(static_cast<std::size_t>(sent));
    } else if (errno != EAGAIN || !patience_.await(socket_.get(), POLLOUT)) {
      return;  // The entry never shows up, and the caller sees the loss or the deadline.
    }
  }
}

std::optional<std::string> JobStore::get(const std::string& key) {
  while (reader_.pull(socket_)) {
    while (auto entry = reader_.next()) entries_.emplace(entry->key, entry->value);
  }
  const auto found = entries_.find(key);
  return found == entries_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace closeranks::internal
