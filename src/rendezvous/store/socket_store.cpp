#include "rendezvous/store/socket_store.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "base/hash.hpp"
#include "base/settings.hpp"
#include "base/socket/tcp.hpp"
#include "base/socket/unix.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "platform/network/listening.hpp"
#include "platform/network/rendezvous_host.hpp"
#include "rendezvous/store/store_socket.hpp"
#include "rendezvous/store/used_store.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kTimeForOwnThread{30};
constexpr int kMillisecondsForServerToClose = 1000;
constexpr std::chrono::seconds kTimeForOneReconnection{1};
// Tells this store from that of another init at the same address.
constexpr const char* kStoreId = "store-id";

std::string socket_name(const std::string& job) {
  return concat("closeranks/job/", geteuid(), "/", public_name(job));
}

}  // namespace

SocketStore::SocketStore(const Identity& identity, const Waiter& waiter)
    : waiter_(waiter),
      job_(identity.job),
      used_id_(per_process<UsedStore>().id),
      session_(StoreSession::Role::client, job_) {
  if (identity.rank == 0) {
    socket_ = serve(identity.place);
    if (!handshake(socket_, Waiter(kTimeForOwnThread)))
      throw Error("init: the store did not start");
    SocketStore::set(kStoreId, concat(random_word()));
  } else {
    connect(identity.place);
  }
}

// A failure is sure to have reached rank 0 only once rank 0 closes the store.
SocketStore::~SocketStore() {
  if (server_) return;
  const bool failed = failed_here_ || log_.find(kFailureKey);
  if (failed || !own_entries_.empty()) used_id_ = id_;
  if (!failed || ended()) return;
  pollfd hang_up{socket_.get(), POLLRDHUP, 0};
  poll(&hang_up, 1, kMillisecondsForServerToClose);
}

// Rank 0 talks to its server through a pair of sockets, so it need not reach its own name.
Fd SocketStore::serve(const RendezvousAddress& place) {
  const bool tcp = place.kind == RendezvousAddress::Kind::tcp;
  ListeningSocket listener =
      tcp ? ListeningSocket::on_port(addresses_for_store(place.host), place.port)
          : ListeningSocket::on_unix_socket(socket_name(job_));
  if (!listener && tcp) {
    throw Error(concat("init: rank 0 cannot serve the store, since port ", place.port,
                       " is in use: another process is rank 0, or MASTER_PORT or CLOSERANKS_STORE "
                       "must name a free port (under torchrun, the store takes MASTER_PORT + 1)"));
  }
  if (!listener) {
    throw Error(
        "init: another process is rank 0 of a job with this MASTER_PORT and CLOSERANKS_JOB");
  }
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw_system_error("open a pair of sockets");
  }
  Fd client(ends[0]);
  Fd served(ends[1]);
  if (!client || !served) throw_system_error("open a pair of sockets");
  server_.emplace(std::move(listener), std::move(served), job_);
  return client;
}

void SocketStore::connect(const RendezvousAddress& place) try {
  if (place.kind == RendezvousAddress::Kind::this_host) {
    socket_ = connect_on_this_host();
    return;
  }
  socket_ = connect_to_store(place, waiter_.timeout(), std::bind_front(&SocketStore::join, this));
  remote_ = place;
  if (const auto reached = peer_address_of(socket_)) set_rendezvous_host(reached->text());
} catch (const Timeout&) {
  if (id_ != 0 && id_ == used_id_) UsedStore::throw_not_replaced(waiter_.timeout());
  throw;
}

Fd SocketStore::connect_on_this_host() {
  const std::string name = socket_name(job_);
  do {
    Fd socket = dial(name, SOCK_STREAM).socket;
    if (socket && join(socket, waiter_)) return socket;
  } while (waiter_.pause());
  throw Timeout(concat("init timed out after ", waiter_.timeout().count(),
                       " s waiting for rank 0 on this host, with the same MASTER_PORT and "
                       "CLOSERANKS_JOB; if it runs as another user, set CLOSERANKS_STORE to "
                       "tcp://localhost:<port>"),
                {0});
}

bool SocketStore::handshake(const Fd& socket, const Waiter& waiter) {
  session_ = {StoreSession::Role::client, job_, read_settings().encrypt};
  hung_up_ = false;
  while (!session_.open() && !ended() && send_all(socket, session_.take_reply(), waiter) &&
         waiter.await(socket.get(), POLLIN)) {
    pull(socket);
  }
  if (session_.state() == StoreSession::State::wrong_key) {
    throw Error(
        "init: the store belongs to another job, or CLOSERANKS_JOB differs between this rank and "
        "rank 0");
  }
  return session_.open() && send_all(socket, session_.take_reply(), waiter);
}

bool SocketStore::pull(const Fd& socket) {
  if (ended()) return false;
  const auto bytes = receive_some(socket);
  if (!bytes && errno != 0) note_breakage(describe_errno(errno));
  hung_up_ = !bytes;
  if (!bytes || bytes->empty()) return false;
  session_.hear(*bytes, log_);
  if (session_.failed()) note_breakage("bytes arrived damaged");
  return true;
}

// A reset says nothing about rank 0, since a firewall can send one.
void SocketStore::note_breakage(std::string cause) {
  if (!remote_ || !breakage_.empty()) return;
  breakage_ = std::move(cause);
  reconnect_by_ = Deadline(read_settings().heartbeat_limit);
  hung_up_ = true;
  close_by_reset(socket_, true);  // The server takes a FIN for a death.
  socket_.reset();
}

void SocketStore::keep_connected() {
  if (breakage_.empty()) return;
  try {
    socket_ = connect_to_store(remote_.value(), kTimeForOneReconnection,
                               std::bind_front(&SocketStore::rejoin, this));
    breakage_.clear();
  } catch (const Timeout&) {
    hung_up_ = true;
    if (!reconnect_by_.passed()) return;
    throw RankFailure(
        concat("init: the connection to rank 0's store broke (", breakage_,
               "), and rank 0 could not be reached again within CLOSERANKS_HEARTBEAT"),
        {0});
  }
}

/// Starts the log afresh. Empty if no store answers.
std::optional<std::uint64_t> SocketStore::ask_for_id(const Fd& socket, const Waiter& waiter) {
  log_ = {};
  for (bool answered = handshake(socket, waiter); answered;) {
    if (const auto id = log_.find(kStoreId)) return hash_text(*id);
    answered = pull(socket) || (!ended() && waiter.await(socket.get(), POLLIN));
  }
  return std::nullopt;
}

bool SocketStore::join(const Fd& socket, const Waiter& waiter) {
  const auto id = ask_for_id(socket, waiter);
  id_ = id.value_or(id_);
  return id && id_ != used_id_;
}

/// The server replays its log, and takes this rank's entries again without harm.
bool SocketStore::rejoin(const Fd& socket, const Waiter& waiter) {
  const EntryLog before = log_;
  const auto id = ask_for_id(socket, waiter);
  if (id == id_) return send_all(socket, session_.wrap(own_entries_), waiter);
  log_ = before;
  hung_up_ = true;
  return id.has_value();  // With another store there, this init's is lost.
}

void SocketStore::set(const std::string& key, const std::string& value) {
  failed_here_ |= key == kFailureKey;
  const std::string entry = encode({key, value});
  own_entries_ += entry;
  // If this fails the entry never shows up, and the caller sees the loss or the deadline.
  if (!ended() && !send_all(socket_, session_.wrap(entry), waiter_) && errno != EAGAIN)
    note_breakage(describe_errno(errno));
}

std::optional<std::string> SocketStore::get(const std::string& key) {
  while (pull(socket_)) {
  }
  return log_.find(key);
}

}  // namespace closeranks::internal
