#include "base/descriptor_limit.hpp"

#include <fcntl.h>
#include <sys/resource.h>

#include <atomic>
#include <cerrno>
#include <system_error>

#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

std::atomic<unsigned> shortages{0};
std::atomic<int> last_shortage{0};

int descriptor_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return static_cast<int>(limit.rlim_cur);  // Linux keeps it within an int.
}

}  // namespace

std::string descriptor_advice(int error) {
  if (error == ENFILE) return " (the limit is the whole host's; raise it with sysctl fs.file-max)";
  // The same limit holds for the descriptors that a user's processes have sent and not received.
  if (error != EMFILE && error != ETOOMANYREFS) return "";
  return " (the limit is " + std::to_string(descriptor_limit()) + "; raise it with ulimit -n)";
}

std::string descriptor_advice_if_scarce() {
  constexpr int kPlenty = 32;
  int unused = 0;
  for (int number = descriptor_limit(); number-- > 0 && unused < kPlenty;) {
    if (fcntl(number, F_GETFD) < 0) ++unused;
  }
  return unused < kPlenty ? "; few descriptors are left" + descriptor_advice(EMFILE) : "";
}

bool note_if_out_of_descriptors(int error) {
  if (error != EMFILE && error != ENFILE && error != ETOOMANYREFS) return false;
  last_shortage = error;
  ++shortages;
  return true;
}

unsigned descriptor_shortages() { return shortages; }

std::function<void()> watch_descriptors() {
  return [before = shortages.load()] {
    if (shortages == before) return;
    throw Error("could not connect to a peer: " + std::generic_category().message(last_shortage) +
                descriptor_advice(last_shortage));
  };
}

}  // namespace closeranks::internal
