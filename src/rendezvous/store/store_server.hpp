#pragma once

#include <list>
#include <map>
#include <string>
#include <thread>

#include "base/deadline.hpp"
#include "base/handles.hpp"
#include "base/socket/listening_socket.hpp"
#include "rendezvous/store/entries.hpp"
#include "rendezvous/store/store_session.hpp"

namespace closeranks::internal {

inline constexpr std::size_t kMostUnprovenClients = 256;

/// Keeps a log of entries and streams all of it to every client that has proved itself, so that a
/// client still knows who had arrived after the server has gone.
class StoreServer {
 public:
  /// `first_client` is already connected, and must prove itself like any other.
  StoreServer(ListeningSocket listener, Fd first_client, std::string job);
  StoreServer(const StoreServer&) = delete;
  StoreServer& operator=(const StoreServer&) = delete;
  ~StoreServer();

 private:
  struct Client {
    Fd socket;
    Deadline prove_by;
    StoreSession session;
    bool readable = true;
    std::size_t log_sent = 0;
    std::string unsent;  ///< The bytes for the last part of that much of the log.
  };

  void serve();
  bool sleep_until_needed();
  void add_client(Fd socket);
  void accept_clients();
  bool listen_to(Client& client);
  void report_lapsed_clients();
  void send_log(Client& client);

  ListeningSocket listener_;
  Fd stop_;
  std::string job_;
  const bool encrypt_;
  const std::chrono::duration<double> heartbeat_limit_;
  std::list<Client> clients_;
  /// By its last key, when each client whose connection has ended counts as gone.
  std::map<std::string, Deadline> lapsed_;
  EntryLog log_;
  std::thread thread_;
};

}  // namespace closeranks::internal
