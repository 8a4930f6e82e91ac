#include "rendezvous/store/store_server.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>
#include <vector>

#include "base/service_thread.hpp"
#include "base/settings.hpp"
#include "base/socket/tcp.hpp"
#include "base/system.hpp"
#include "rendezvous/store/store.hpp"
#include "rendezvous/store/store_socket.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kTimeToProve{30};
constexpr int kSweepMilliseconds = 1000;
// Few enough that a crowd cannot push a client out before it has been heard.
constexpr int kAcceptsPerRound = 16;
constexpr int kReadsPerRound = 32;

bool is_tcp(const Fd& socket) {
  int domain = AF_UNIX;
  socklen_t length = sizeof domain;
  getsockopt(socket.get(), SOL_SOCKET, SO_DOMAIN, &domain, &length);
  return domain != AF_UNIX;
}

}  // namespace

StoreServer::StoreServer(ListeningSocket listener, Fd first_client, std::string job)
    : listener_(std::move(listener)),
      stop_(eventfd(0, EFD_CLOEXEC), "create an event"),
      job_(std::move(job)),
      encrypt_(read_settings().encrypt),
      heartbeat_limit_(read_settings().heartbeat_limit) {
  add_client(std::move(first_client));
  thread_ = start_thread("cr-store", [this] { serve(); });
}

StoreServer::~StoreServer() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void StoreServer::serve() try {
  for (bool running = true; running;) {
    running = sleep_until_needed();
    accept_clients();
    clients_.remove_if([this](Client& client) { return !listen_to(client); });
    report_lapsed_clients();
    for (Client& client : clients_) send_log(client);
  }
} catch (const std::exception& error) {
  print_thread_failure("cr-store", error);
  clients_.clear();
}

bool StoreServer::sleep_until_needed() {
  std::vector<pollfd> watched{{stop_.get(), POLLIN, 0}, {listener_.descriptor(), POLLIN, 0}};
  for (const Client& client : clients_) {
    const bool behind = client.session.open() &&
                        (client.log_sent < log_.encoded().size() || !client.unsent.empty());
    watched.push_back(
        {client.socket.get(), static_cast<short>(POLLIN | (behind ? POLLOUT : 0)), 0});
  }
  poll(watched.data(), watched.size(), kSweepMilliseconds);
  const bool stopping = watched[0].revents != 0;
  auto polled = watched.begin() + 2;
  for (Client& client : clients_) client.readable = (polled++)->revents != 0 || stopping;
  return !stopping;
}

void StoreServer::add_client(Fd socket) {
  clients_.push_back(
      {std::move(socket), Deadline(kTimeToProve), {StoreSession::Role::server, job_, encrypt_}});
}

void StoreServer::accept_clients() {
  for (int accepted = 0; accepted < kAcceptsPerRound; ++accepted) {
    Fd socket = listener_.accept();
    if (!socket) break;
    add_client(std::move(socket));
  }
  // The oldest go, so that silent connections cannot lock the job out. A rank just dials again.
  std::size_t unproven = 0;
  for (auto client = clients_.end(); client != clients_.begin();) {
    --client;
    if (!client->session.open() && ++unproven > kMostUnprovenClients) {
      client = clients_.erase(client);
    }
  }
}

bool StoreServer::listen_to(Client& client) {
  StoreSession& session = client.session;
  for (int reads = 0; client.readable && reads < kReadsPerRound; ++reads) {
    const auto bytes = receive_some(client.socket);
    if (!bytes) {
      // Over TCP, a reset may be a firewall's, and the client then comes back.
      const bool may_return = errno != 0 && is_tcp(client.socket);
      if (session.open())
        lapsed_[session.last_key()] = Deadline(heartbeat_limit_ * (may_return ? 1 : 0));
      return false;
    }
    if (bytes->empty()) break;
    const bool was_open = session.open();
    session.hear(*bytes, log_);
    if (!session.last_key().empty()) lapsed_.erase(session.last_key());
    if (was_open && session.failed()) close_by_reset(client.socket, true);
    // The handshake's few bytes always fit a new socket's buffer.
    const std::string reply = session.take_reply();
    if (!reply.empty()) send(client.socket.get(), reply.data(), reply.size(), MSG_NOSIGNAL);
    if (session.failed()) return false;
  }
  return session.open() || !client.prove_by.passed();
}

void StoreServer::report_lapsed_clients() {
  std::erase_if(lapsed_, [this](const auto& lapse) {
    if (!lapse.second.passed()) return false;
    if (const std::string key = gone_after(lapse.first); key.size() <= kLongestKey)
      log_.add({key, "1"});
    return true;
  });
}

void StoreServer::send_log(Client& client) {
  constexpr std::size_t kBytesAtOnce = 64 << 10;
  while (client.session.open()) {
    if (client.unsent.empty()) {
      const std::string_view next = log_.encoded().substr(client.log_sent, kBytesAtOnce);
      if (next.empty()) return;
      client.unsent = client.session.wrap(next);
      client.log_sent += next.size();
    }
    const ssize_t sent =
        send(client.socket.get(), client.unsent.data(), client.unsent.size(), MSG_NOSIGNAL);
    if (sent <= 0) return;
    client.unsent.erase(0, static_cast<std::size_t>(sent));
  }
}

}  // namespace closeranks::internal
