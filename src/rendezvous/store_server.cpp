#include "rendezvous/store_server.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <vector>

#include "base/system.hpp"
#include "base/unix_socket.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kTimeToShowSecret{30};
constexpr int kSweepMilliseconds = 1000;

}  // namespace

StoreServer::StoreServer(Fd listener, std::string secret)
    : listener_(std::move(listener)),
      stop_(eventfd(0, EFD_CLOEXEC), "create an event"),
      secret_(std::move(secret)),
      thread_(start_thread("cr-store", [this] { serve(); })) {}

StoreServer::~StoreServer() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void StoreServer::serve() {
  for (bool running = true; running;) {
    running = sleep_until_needed();
    while (Fd socket = accept_from(listener_)) {
      clients_.push_back({std::move(socket), Clock::now() + kTimeToShowSecret});
    }
    clients_.remove_if([this](Client& client) { return !take_entries(client); });
    for (Client& client : clients_) send_log(client);
  }
}

bool StoreServer::sleep_until_needed() {
  std::vector<pollfd> watched{{stop_.get(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
  for (const Client& client : clients_) {
    const bool behind = client.admitted && client.log_sent < log_.size();
    watched.push_back(
        {client.socket.get(), static_cast<short>(POLLIN | (behind ? POLLOUT : 0)), 0});
  }
  poll(watched.data(), watched.size(), kSweepMilliseconds);
  return watched[0].revents == 0;
}

bool StoreServer::take_entries(Client& client) {
  client.reader.pull(client.socket);
  while (const auto entry = client.reader.next()) {
    if (!client.admitted) {
      if (entry->value != secret_) return false;
      client.admitted = true;
    } else if (keys_.insert(entry->key).second) {
      log_ += encode(*entry);
    }
  }
  return !client.reader.ended() && (client.admitted || Clock::now() < client.admit_by);
}

void StoreServer::send_log(Client& client) {
  if (!client.admitted || client.log_sent == log_.size()) return;
  const ssize_t sent = send(client.socket.get(), log_.data() + client.log_sent,
                            log_.size() - client.log_sent, MSG_NOSIGNAL);
  if (sent > 0) client.log_sent += static_cast<std::size_t>(sent);
}

}  // namespace closeranks::internal
