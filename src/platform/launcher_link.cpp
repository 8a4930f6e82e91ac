#include "platform/launcher_link.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <stdexcept>

#include "base/descriptor_limit.hpp"
#include "base/handles.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "platform/launchers.hpp"

namespace closeranks::internal {
namespace {

// The other end is python/closeranks/cli/launcher/rank_reports.py.
void tell_launcher(const std::string& message, int flags) {
  const auto run = environment_value("TORCHELASTIC_RUN_ID");
  const auto node = environment_value("GROUP_RANK");
  if (!run || !node) return;
  const std::string name = concat("closeranks/launcher/", geteuid(), "/", *node, "/", *run);
  sockaddr_un address{AF_UNIX, {}};
  const std::size_t copied = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const Fd sender(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!sender) note_if_out_of_descriptors(errno);
  const timeval longest_wait{1, 0};
  setsockopt(sender.get(), SOL_SOCKET, SO_SNDTIMEO, &longest_wait, sizeof longest_wait);
  sendto(sender.get(), message.data(), message.size(), MSG_NOSIGNAL | flags,
         reinterpret_cast<const sockaddr*>(&address),
         static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied));
}

}  // namespace

void tell_launcher_of_loss(const std::vector<int>& members) {
  tell_launcher(join(members, " "), MSG_DONTWAIT);
}

// The job's status depends on these two, so they wait for room in the launcher's queue.
void tell_launcher_of_eviction(const std::vector<int>& members) {
  tell_launcher("evicted " + join(members, " "), 0);
}

void tell_launcher_of_admission(int member) {
  try {
    tell_launcher(concat("joined ", original_launch().rank, " ", member), 0);
  } catch (const std::invalid_argument&) {
    // No launcher of ours has set these variables.
  }
}

}  // namespace closeranks::internal
