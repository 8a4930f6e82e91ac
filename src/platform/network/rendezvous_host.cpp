#include "platform/network/rendezvous_host.hpp"

#include <unistd.h>

#include <array>
#include <climits>
#include <mutex>
#include <optional>
#include <utility>

#include "base/handles.hpp"
#include "platform/identity.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kTimeToResolveRendezvous{2};

struct RendezvousHost {
  std::mutex mutex;
  std::string name;
  std::optional<std::vector<IpAddress>> addresses;
};

std::string default_rendezvous_host() {
  if (std::string named = rendezvous_hints().host; !named.empty()) return named;
  std::array<char, HOST_NAME_MAX + 1> own{};
  gethostname(own.data(), own.size() - 1);
  return own.data();
}

}  // namespace

void set_rendezvous_host(const std::string& host) {
  auto& known = per_process<RendezvousHost>();
  const std::lock_guard lock(known.mutex);
  if (std::exchange(known.name, host) != host) known.addresses.reset();
}

std::string rendezvous_host() {
  auto& known = per_process<RendezvousHost>();
  const std::lock_guard lock(known.mutex);
  return known.name.empty() ? default_rendezvous_host() : known.name;
}

// The lock is not held during the look-up, which checks for interrupts and so may take the GIL.
std::vector<IpAddress> rendezvous_addresses() {
  auto& known = per_process<RendezvousHost>();
  std::unique_lock lock(known.mutex);
  if (known.addresses) return *known.addresses;
  const std::string name = known.name;
  lock.unlock();
  std::vector<IpAddress> found = resolve(rendezvous_host(), Waiter(kTimeToResolveRendezvous));
  lock.lock();
  if (known.name == name) known.addresses = found;
  return found;
}

}  // namespace closeranks::internal
