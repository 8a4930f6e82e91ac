#include "collectives/multihost/header_exchange.hpp"

#include <algorithm>
#include <limits>

#include "collectives/multihost/inline_payload.hpp"

namespace closeranks::internal {
namespace {

/// The signatures of several ranks, folded into one.
struct Summary {
  void add(const Summary& other) {
    differences |= other.differences | (digest ^ other.digest);
    checksum += other.checksum;
    largest = std::max(largest, other.largest);
    not_inline += other.not_inline;
  }

  std::uint64_t digest;
  std::uint64_t differences = 0;
  std::uint64_t checksum = 0;
  std::uint64_t largest = 0;
  std::uint64_t not_inline = 0;
};

// An inline payload starts with its length, and this length means that there is no payload.
constexpr std::uint64_t kNoInlinePayload = std::numeric_limits<std::uint64_t>::max();

Summary summarise_host(const Slots& slots) {
  Summary summary{slots.stamp(0)[0]};
  for (int local = 0; local < slots.size(); ++local) {
    const auto [digest, checksum, aux] = slots.stamp(local);
    Reader slot({slots.inbox(local, slots.capacity()), slots.capacity()});
    summary.add({digest, 0, checksum, aux, slot.get<std::uint64_t>() == kNoInlinePayload});
  }
  return summary;
}

}  // namespace

Task exchange_headers(CollectiveContext& context, Headers& headers) {
  Slots& slots = context.slots();
  if (context.rejected() || context.call().runs_after_check() || !load_inline_payload(context)) {
    std::memcpy(slots.outbox(slots.capacity()), &kNoInlinePayload, sizeof kNoInlinePayload);
  }
  co_await context.step();

  const Summary here = summarise_host(slots);
  Bytes& blob = headers.own_blob;
  if (slots.rank() == 0) {
    put(blob, here);
    if (here.differences == 0 && here.not_inline == 0) append_inline_payloads(context, blob);
  }
  HostBlobs& blobs = headers.payloads;
  co_await all_gather_by_host(context, blob, blobs);

  Summary all{Reader(blobs.by_host[0]).get<Summary>().digest};
  for (ByteSpan& of_host : blobs.by_host) {
    Reader reader(of_host);
    all.add(reader.get<Summary>());
    of_host = reader.rest();
  }
  headers.agree = !context.rejected() && all.differences == 0 && all.checksum == 0;
  headers.all_inline = all.not_inline == 0;
  headers.largest_aux = all.largest;
  headers.largest_aux_on_host = here.largest;
}

}  // namespace closeranks::internal
