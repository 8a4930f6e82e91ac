#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "base/handles.hpp"
#include "base/waiter.hpp"
#include "platform/identity.hpp"

// A store's use of stream sockets.
namespace closeranks::internal {

/// What has arrived, up to a bound, which may be no bytes. Nothing once the connection has ended:
/// errno is then 0 if the peer has closed it in good order.
std::optional<std::string> receive_some(const Fd& socket);

/// False if the peer has gone or time has run out.
bool send_all(const Fd& socket, std::string_view bytes, const Waiter& waiter);

/// Whether a fresh connection, given so much time, turns out to lead to the store.
using StoreHandshake = std::function<bool(const Fd&, const Waiter&)>;

/// Tries the host's addresses in turn until `handshake` accepts one. Throws Timeout, which lists
/// them with the reason why each failed.
Fd connect_to_store(const RendezvousAddress& place, std::chrono::duration<double> timeout,
                    const StoreHandshake& handshake);

}  // namespace closeranks::internal
