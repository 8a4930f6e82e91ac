#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

#include "backend.hpp"

namespace bench {

/// Zeroed memory that all ranks, which must be on one host, share until they exit.
template <class Layout>
Layout& map_shared(Backend& backend) {
  const auto require = [](bool succeeded, const char* action) {
    if (!succeeded) throw std::system_error(errno, std::generic_category(), action);
  };
  const auto from_rank_0 = [&](int value) {
    return std::to_string(static_cast<int>(backend.largest(backend.rank() == 0 ? value : 0)));
  };
  const int own = memfd_create("bench", 0);
  require(own >= 0 && ftruncate(own, sizeof(Layout)) == 0, "create shared memory");
  std::string path = "/proc/";
  path.append(from_rank_0(getpid())).append("/fd/").append(from_rank_0(own));
  const int file = open(path.c_str(), O_RDWR);
  require(file >= 0, "open shared memory");
  void* memory = mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  require(memory != MAP_FAILED, "map shared memory");
  return *static_cast<Layout*>(memory);
}

}  // namespace bench
