#include "transport/ucx/ring.hpp"

#include <algorithm>
#include <cstring>

namespace closeranks::internal::ucx {
namespace {

// Registering pins the whole ring, which a stream of small messages is spared.
constexpr std::size_t kSmallestDirectTransfer = 8192;

template <class Copy>
std::size_t for_each_run(std::uint64_t position, std::span<const iovec> parts, std::size_t limit,
                         Copy copy) {
  std::size_t total = 0;
  for (const iovec& part : parts) {
    for (std::size_t done = 0; done < part.iov_len && total < limit;) {
      const std::size_t bytes =
          std::min({part.iov_len - done, limit - total, Ring::bytes_before_wrap(position + total)});
      copy(position + total, static_cast<std::byte*>(part.iov_base) + done, bytes);
      done += bytes;
      total += bytes;
    }
  }
  return total;
}

}  // namespace

Ring::Ring(ucp_context_h context)
    : context_(context), memory_(create_shared_memory("cr-ucx", kBytes), kBytes) {}

Ring::~Ring() {
  if (registration_ != nullptr) ucp().mem_unmap(context_, registration_);
}

std::size_t Ring::put(std::uint64_t position, std::span<const iovec> parts, std::size_t limit) {
  return for_each_run(position, parts, limit,
                      [this](std::uint64_t start, const std::byte* source, std::size_t bytes) {
                        std::memcpy(at(start), source, bytes);
                      });
}

std::size_t Ring::get(std::uint64_t position, std::span<const iovec> parts,
                      std::size_t limit) const {
  return for_each_run(position, parts, limit,
                      [this](std::uint64_t start, std::byte* target, std::size_t bytes) {
                        std::memcpy(target, at(start), bytes);
                      });
}

void Ring::offer_registration(std::size_t bytes, ucp_request_param_t& request) {
  if (bytes < kSmallestDirectTransfer) return;
  if (!std::exchange(tried_to_register_, true)) {
    const ucp_mem_map_params_t whole{
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = memory_.data(),
        .length = kBytes};
    if (ucp().mem_map(context_, &whole, &registration_) != UCS_OK) registration_ = nullptr;
  }
  if (registration_ == nullptr) return;
  request.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
  request.memh = registration_;
}

}  // namespace closeranks::internal::ucx
