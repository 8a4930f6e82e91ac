#include "collectives/compressed/encoded_sums.hpp"

#include <algorithm>
#include <bit>

namespace closeranks::internal {
namespace {

// Sums stay in the first-level cache between their stages.
constexpr std::size_t kSumsAtOnce = 16 * WireCodec::kBlock;
static_assert(PartialFormat::kGrain % WireCodec::kBlock == 0);

std::byte* bytes_in(std::vector<float>& floats) {
  return reinterpret_cast<std::byte*>(floats.data());
}

}  // namespace

EncodedSums::EncodedSums(CollectiveContext& context, bool encoded_result)
    : context_(context),
      encoded_result_(encoded_result),
      dtype_(first_array(context.call().input).dtype()),
      item_size_(first_array(context.call().input).item_size()),
      op_(context.call().reduction.op),
      codec_(context.isa(), context.call().wire),
      adder_(context.isa(), dtype_, op_ == Op::premul_sum ? op_ : Op::sum),
      finisher_(context.isa(), encoded_result ? DType::float32 : dtype_,
                op_ == Op::avg ? op_ : Op::sum),
      sums_(kSumsAtOnce),
      finished_(kSumsAtOnce) {}

void EncodedSums::add_on_host(std::size_t position, std::size_t count, std::byte* sums) {
  const Slots& slots = context_.slots();
  parts_.clear();
  for (int local = 0; local < slots.size(); ++local) {
    parts_.push_back({local, 1, true, slots.inbox(local, slots.capacity()) + position,
                      std::bit_cast<double>(slots.stamp(local)[2])});
  }
  adder_.accumulate(parts_, count, sums);
}

void EncodedSums::make(std::size_t position, const Run& run) {
  if (run.count == 0) return;
  if (run.kept) return add_on_host(position, run.count, run.partials + kept_bytes(run.first));
  const Slots& slots = context_.slots();
  if (slots.size() == 1 && op_ != Op::premul_sum) {
    return codec_.encode(dtype_, slots.inbox(0, slots.capacity()) + position, run.count,
                         run.partials + WireCodec::bytes(run.first));
  }
  for (std::size_t done = 0; done < run.count; done += kSumsAtOnce) {
    const std::size_t count = std::min(kSumsAtOnce, run.count - done);
    add_on_host(position + done * item_size_, count, bytes_in(sums_));
    codec_.encode(DType::float32, bytes_in(sums_), count,
                  run.partials + WireCodec::bytes(run.first + done));
  }
}

void EncodedSums::finish(std::span<const std::byte* const> by_host, std::size_t count,
                         const Region& result) {
  const int own = context_.topology().own_host();
  for (std::size_t done = 0; done < count; done += kSumsAtOnce) {
    const std::size_t now = std::min(kSumsAtOnce, count - done);
    copy_bytes(bytes_in(sums_), by_host[own] + kept_bytes(done), kept_bytes(now));
    for (int host = 0; host < std::ssize(by_host); ++host) {
      if (host != own) codec_.decode_add(by_host[host] + WireCodec::bytes(done), now, sums_.data());
    }
    const Subtree whole{0, context_.size(), false, bytes_in(sums_)};
    const bool finished_already = encoded_result_ && op_ != Op::avg;
    if (!finished_already) finisher_.finish({&whole, 1}, now, bytes_in(finished_));
    if (encoded_result_) {
      codec_.encode(DType::float32, bytes_in(finished_already ? sums_ : finished_), now,
                    result.at(result_bytes(done)));
    } else {
      result.write(result_bytes(done), result_bytes(now), bytes_in(finished_));
    }
  }
}

}  // namespace closeranks::internal
