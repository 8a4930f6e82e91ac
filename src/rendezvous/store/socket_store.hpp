#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "base/handles.hpp"
#include "base/waiter.hpp"
#include "platform/identity.hpp"
#include "rendezvous/store/store.hpp"
#include "rendezvous/store/store_server.hpp"
#include "rendezvous/store/store_session.hpp"

namespace closeranks::internal {

/// Our own store, on a Unix socket or a TCP port. Rank 0 serves it while this object lives.
class SocketStore final : public Store {
 public:
  SocketStore(const Identity& identity, const Waiter& waiter);
  ~SocketStore() override;

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;
  bool lost() const override { return ended() && breakage_.empty(); }
  void keep_connected() override;
  bool mirrored() const override { return true; }

 private:
  Fd serve(const RendezvousAddress& place);
  void connect(const RendezvousAddress& place);
  Fd connect_on_this_host();
  bool handshake(const Fd& socket, const Waiter& waiter);
  bool pull(const Fd& socket);
  bool ended() const { return hung_up_ || session_.failed(); }
  void note_breakage(std::string cause);
  std::optional<std::uint64_t> ask_for_id(const Fd& socket, const Waiter& waiter);
  bool join(const Fd& socket, const Waiter& waiter);
  bool rejoin(const Fd& socket, const Waiter& waiter);

  const Waiter& waiter_;
  std::string job_;
  std::uint64_t id_ = 0;
  std::atomic<std::uint64_t>& used_id_;
  std::optional<StoreServer> server_;
  Fd socket_;
  StoreSession session_;
  EntryLog log_;
  std::optional<RendezvousAddress> remote_;  ///< Of a store that was reached over TCP.
  std::string own_entries_;                  ///< Encoded, for a new connection.
  std::string breakage_;  ///< Why the connection broke, until there is a new one.
  Deadline reconnect_by_;
  bool hung_up_ = false;
  bool failed_here_ = false;
};

}  // namespace closeranks::internal
