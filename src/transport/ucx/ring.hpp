#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/handles.hpp"
#include "transport/ucx/library.hpp"

namespace closeranks::internal::ucx {

/// Staging for one direction of a stream, addressed by position in the stream. Its pages cost
/// nothing until they are used.
class Ring {
 public:
  static constexpr std::size_t kBytes = std::size_t{1} << 20;

  explicit Ring(ucp_context_h context);
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring();

  static std::size_t bytes_before_wrap(std::uint64_t position) {
    return kBytes - position % kBytes;
  }
  std::byte* at(std::uint64_t position) const { return memory_.data() + position % kBytes; }

  /// Each copies up to `limit` bytes, and returns their number.
  std::size_t put(std::uint64_t position, std::span<const iovec> parts, std::size_t limit);
  std::size_t get(std::uint64_t position, std::span<const iovec> parts, std::size_t limit) const;

  /// Lets the device reach the ring directly, if a transfer of this size gains by that.
  void offer_registration(std::size_t bytes, ucp_request_param_t& request);

 private:
  ucp_context_h context_;
  Mapping memory_;
  ucp_mem_h registration_ = nullptr;
  bool tried_to_register_ = false;
};

}  // namespace closeranks::internal::ucx
