#include "collectives/shortcut.hpp"

#include <bit>
#include <cstdlib>

#include "collectives/algorithms.hpp"
#include "collectives/signature.hpp"

namespace closeranks::internal {

Shortcut::Shortcut(Slots& slots, const Notices& notices, Isa isa, bool one_host)
    : slots_(slots),
      notices_(notices),
      isa_(isa),
      limit_(one_host ? one_step_limit(slots.size()) : 0),
      sources_(slots.size()) {}

bool Shortcut::applies(const Array& input, const Array& output, Op op) {
  const std::size_t count = input.count();
  const std::size_t bytes = count * input.item_size();
  const auto from = reinterpret_cast<std::intptr_t>(input.data());
  const auto to = reinterpret_cast<std::intptr_t>(output.data());
  if (count == 0 || count > limit_ || bytes > limit_ || output.count() != count ||
      output.dtype() != input.dtype() || !input.contiguous() || !output.contiguous() ||
      !output.writable() || from == 0 || to == 0 ||
      (from != to && static_cast<std::size_t>(std::abs(to - from)) < bytes)) {
    return false;
  }
  if (input.dtype() != dtype_ || op != op_) {
    dtype_ = input.dtype();
    op_ = op;
    kernel_ = op == Op::premul_sum ? nullptr : find_reduce_kernel(isa_, dtype_, op);
  }
  return kernel_ != nullptr;
}

bool Shortcut::attempt(const Array& input, const Array& output, Reduction reduction) {
  const std::size_t bytes = input.count() * input.item_size();
  const std::uint64_t common =
      mix(digest_of(Collective::all_reduce, input, reduction.op, 0), input.count());
  copy_bytes(slots_.outbox(bytes), input.data(), bytes);
  slots_.publish({common, 0, std::bit_cast<std::uint64_t>(reduction.factor)});

  bool agreed = false;
  for (int polls = 0; polls < kPollsBeforeYielding && !(agreed = slots_.all_arrived()); ++polls) {
    cpu_relax();
  }
  for (int rank = 0; agreed && rank < slots_.size(); ++rank) {
    const bool own = rank == slots_.rank();
    agreed = own || slots_.stamp(rank)[0] == common;
    sources_[rank] = own ? static_cast<const std::byte*>(input.data()) : slots_.inbox(rank, bytes);
  }
  // After a fault, a rank that gave up before the last one came may have failed this call.
  if (!agreed || notices_.has_fault()) {
    slots_.rewind();
    return false;
  }
  kernel_({sources_.data(), slots_.size(), input.count(),
           static_cast<std::byte*>(const_cast<void*>(output.data())), nullptr, nullptr});
  return true;
}

}  // namespace closeranks::internal
