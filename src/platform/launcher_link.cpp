#include "platform/launcher_link.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstddef>

#include "base/handles.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"

namespace closeranks::internal {

// The other end is python/closeranks/cli/losses.py.
void tell_launcher_of_loss(const std::vector<int>& members) {
  const auto run = environment_value("TORCHELASTIC_RUN_ID");
  const auto node = environment_value("GROUP_RANK");
  if (!run || !node) return;
  const std::string name = concat("closeranks/launcher/", geteuid(), "/", *node, "/", *run);
  sockaddr_un address{AF_UNIX, {}};
  const std::size_t copied = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const std::string message = join(members, " ");
  const Fd sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  sendto(sender.get(), message.data(), message.size(), MSG_NOSIGNAL,
         reinterpret_cast<const sockaddr*>(&address),
         static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied));
}

}  // namespace closeranks::internal
