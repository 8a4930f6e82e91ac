#include "collectives/coalescing.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>

#include "base/dtype.hpp"
#include "base/system.hpp"
#include "base/tuning.hpp"

namespace closeranks::internal {
namespace {

std::size_t pieces_in(Form form, int size) { return form == Form::pieces ? size : 1; }

std::size_t pieces_in(const Call& call, int size) {
  return std::max(pieces_in(call.traits().input, size), pieces_in(call.traits().output, size));
}

/// Data that is only moved can share a pack whatever it is.
DType packed_dtype(const Call& call) {
  return call.traits().reduces ? first_array(call.input).dtype() : DType::uint8;
}

/// The bytes of each of its pieces, if the call belongs in a pack. This depends only on what the
/// check compares, so ranks that agree make the same packs.
std::optional<std::size_t> packable_bytes(const Call& call, int size) {
  const Traits& traits = call.traits();
  std::size_t least = SIZE_MAX;
  std::size_t most = 0;
  const auto measure = [&](int /*rank*/, const Region& piece) {
    least = std::min(least, piece.bytes());
    most = std::max(most, piece.bytes());
  };
  for_each_region(traits.input, call.input, size, measure);
  for_each_region(traits.output, call.output, size, measure);
  if (least != most || most > tuning::kLargestPackedMember / pieces_in(call, size))
    return std::nullopt;
  return most;
}

/// Whether a call writes what another uses, so that they must run one by one. Strided arrays may
/// interleave on some ranks only, so just their first elements count.
bool share_memory(const std::vector<SignedCall>& calls) {
  struct Use {
    std::uintptr_t start;
    std::uintptr_t end;
    const SignedCall* call;
    bool writes;
  };
  std::vector<Use> uses;
  uses.reserve(2 * calls.size());
  for (const SignedCall& each : calls) {
    const auto note = [&](const Array& array, bool writes) {
      if (array.count() == 0) return;
      const auto start = reinterpret_cast<std::uintptr_t>(array.data());
      const std::size_t items = array.contiguous() ? array.count() : 1;
      uses.push_back({start, start + items * array.item_size(), &each, writes});
    };
    for (const Pieces* side : {&each.call.input, &each.call.output}) {
      note(side->whole(), side == &each.call.output);
      for (const Array& array : side->list()) note(array, side == &each.call.output);
    }
  }
  std::ranges::sort(uses, {}, &Use::start);
  for (auto use = uses.begin(); use != uses.end(); ++use) {
    for (auto later = use + 1; later != uses.end() && later->start < use->end; ++later) {
      if (later->call != use->call && (use->writes || later->writes)) return true;
    }
  }
  return false;
}

std::vector<SignedCall> pack_small_ones(std::vector<SignedCall> calls, int rank, int size,
                                        Isa isa) {
  std::vector<SignedCall> fewer;
  std::array<Pack*, static_cast<std::size_t>(DType::opaque) + 1> open{};
  std::size_t room = 0;
  for (SignedCall& each : calls) {
    const std::optional<std::size_t> bytes = packable_bytes(each.call, size);
    if (!bytes) {
      fewer.push_back(std::move(each));
      continue;
    }
    Pack*& pack = open[static_cast<std::size_t>(packed_dtype(each.call))];
    if (pack == nullptr ||
        (pack->piece_bytes() + *bytes) * pieces_in(each.call, size) > tuning::kLargestPack) {
      fewer.push_back({.pack = std::make_shared<Pack>()});
      pack = fewer.back().pack.get();
    }
    pack->add(std::move(each.call), *bytes);
    room = std::max(room, pack->room(size));
  }
  const auto memory = std::make_shared<Bytes>(room);
  for (SignedCall& each : fewer) {
    if (!each.pack) continue;
    each.call = each.pack->combined(memory, size);
    sign(each, rank, size, isa);
  }
  return fewer;
}

}  // namespace

void Pack::add(Call&& member, std::size_t bytes) {
  members_.push_back(std::move(member));
  piece_bytes_ += bytes;
}

// An all_reduce works in place.
std::size_t Pack::output_offset(int size) const {
  const Traits& traits = members_.front().traits();
  if (traits.input == traits.output) return 0;
  return round_up(pieces_in(traits.input, size) * piece_bytes_, kCacheLine);
}

std::size_t Pack::room(int size) const {
  return output_offset(size) + pieces_in(members_.front().traits().output, size) * piece_bytes_;
}

Call Pack::combined(std::shared_ptr<Bytes> memory, int size) {
  memory_ = std::move(memory);
  size_ = size;
  const Call& first = members_.front();
  const DType dtype = packed_dtype(first);
  const auto side = [&](Form form, std::size_t offset) {
    const std::size_t count = pieces_in(form, size) * piece_bytes_ / item_size(dtype);
    return Array(memory_->data() + offset, count, dtype).flattened();
  };
  return {first.collective, side(first.traits().input, 0),
          side(first.traits().output, output_offset(size)), first.reduction};
}

/// Calls visit(region, its place). A rank's piece of the pack is its pieces of all the members.
template <class Visit>
void Pack::for_each_part(Form form, Pieces Call::*side, std::byte* packed, Visit&& visit) const {
  for (const Call& member : members_) {
    std::size_t bytes = 0;
    for_each_region(form, member.*side, size_, [&](int rank, const Region& region) {
      visit(region, packed + rank * piece_bytes_);
      bytes = region.bytes();
    });
    packed += bytes;
  }
}

void Pack::load() {
  for_each_part(members_.front().traits().input, &Call::input, memory_->data(),
                [](const Region& input, std::byte* to) { input.read(0, input.bytes(), to); });
  loaded_ = true;
}

void Pack::unload(Undo* undo) {
  if (!std::exchange(loaded_, false)) return;
  for_each_part(members_.front().traits().output, &Call::output,
                memory_->data() + output_offset(size_),
                [&](const Region& output, const std::byte* from) {
                  if (undo != nullptr) undo->save(output);
                  output.write(0, output.bytes(), from);
                });
}

std::vector<SignedCall> coalesce(std::vector<SignedCall> calls, int rank, int size, Isa isa) {
  if (calls.size() < 2) return calls;
  const Traits& traits = calls.front().call.traits();
  const bool packable = !traits.pairwise && traits.root_side == RootSide::neither;
  const bool entangled = packable && share_memory(calls);
  Signature all{.common = entangled ? 1U : 2U};
  std::string listed;
  for (const SignedCall& each : calls) {
    all.common = mix(all.common, each.signature.common);
    all.balance = all.balance * 3 + each.signature.balance;
    const Array& array = first_array(each.call.input);
    listed.append(listed.empty() ? "" : ", ").append(std::to_string(array.count()));
    listed.append(" of ").append(ItemType::of(array).text());
  }
  if (entangled) listed += ", which share memory";
  if (packable && !entangled) calls = pack_small_ones(std::move(calls), rank, size, isa);
  SignedCall& first = calls.front();
  first.signature = {all.common, all.balance, first.signature.note};
  first.batch = std::move(listed);
  return calls;
}

}  // namespace closeranks::internal
