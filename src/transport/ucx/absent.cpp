// Stands in for the transport in a build without UCX's headers.

#include "closeranks/errors.hpp"
#include "transport/ucx/devices.hpp"
#include "transport/ucx/ucx.hpp"

namespace closeranks::internal {

void start_ucx() {
  throw Error(
      "this build of closeranks has no UCX transport: install the headers of UCX 1.13 or newer "
      "(libucx-dev, ucx-devel or conda-forge's ucx) and build closeranks again, with "
      "CMAKE_PREFIX_PATH set if UCX is in an unusual place");
}

bool ucx_drives(const std::string& /*device*/) { return false; }

// NOLINTNEXTLINE(performance-unnecessary-value-param)
std::unique_ptr<Stream> make_ucx_stream(Fd /*socket*/) {
  start_ucx();
  return nullptr;
}

}  // namespace closeranks::internal
