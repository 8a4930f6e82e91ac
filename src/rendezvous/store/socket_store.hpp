#pragma once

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
  bool lost() const override { return hung_up_ || session_.failed(); }
  bool mirrored() const override { return true; }

 private:
  Fd serve(const RendezvousAddress& place);
  Fd connect_on_this_host();
  bool handshake(const Fd& socket, const Waiter& waiter);
  bool pull(const Fd& socket);

  const Waiter& waiter_;
  std::string job_;
  std::optional<StoreServer> server_;
  Fd socket_;
  StoreSession session_;
  EntryLog log_;
  bool hung_up_ = false;
  bool failed_here_ = false;
};

}  // namespace closeranks::internal
