#include "collectives/coalescing.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "base/dtype.hpp"
#include "base/system.hpp"
#include "collectives/temporary_outputs.hpp"
#include "collectives/tuning.hpp"

namespace closeranks::internal {
namespace {

std::size_t pieces_in(Form form, int size) { return form == Form::pieces ? size : 1; }

std::size_t pieces_in(const Call& call, int size) {
  return std::max(pieces_in(call.traits().input, size), pieces_in(call.traits().output, size));
}

/// Data that is only moved can be coalesced whatever its dtype.
DType coalesced_dtype(const Call& call) {
  return call.traits().reduces ? first_array(call.input).dtype() : DType::uint8;
}

/// The bytes of each of its pieces, if the call is to be coalesced. This depends only on what the
/// check compares, so ranks that agree coalesce alike.
std::optional<std::size_t> coalescible_bytes(const Call& call, int size) {
  const Traits& traits = call.traits();
  std::size_t least = SIZE_MAX;
  std::size_t most = 0;
  const auto measure = [&](int /*rank*/, const Region& piece) {
    least = std::min(least, piece.bytes());
    most = std::max(most, piece.bytes());
  };
  for_each_region(traits.input, call.input, size, measure);
  for_each_region(traits.output, call.output, size, measure);
  if (least != most || most > tuning::kLargestCoalescedMember / pieces_in(call, size))
    return std::nullopt;
  return most;
}

/// Empty if the pieces are equal, since the count of the input then tells all.
std::string uneven_pieces_text(const std::vector<Array>& pieces) {
  if (std::ranges::adjacent_find(pieces, std::not_equal_to(), &Array::count) == pieces.end())
    return "";
  std::string text = " among";
  for (const Array& piece : pieces) text.append(" ").append(std::to_string(piece.count()));
  return text;
}

std::vector<ValidatedCall> coalesce_small_calls(std::vector<ValidatedCall> calls, int rank,
                                                int size, Isa isa) {
  std::vector<ValidatedCall> fewer;
  std::array<CoalescedCall*, static_cast<std::size_t>(DType::opaque) + 1> open{};
  std::size_t room = 0;
  for (ValidatedCall& each : calls) {
    const std::optional<std::size_t> bytes = coalescible_bytes(each.call, size);
    if (!bytes) {
      fewer.push_back(std::move(each));
      continue;
    }
    CoalescedCall*& target = open[static_cast<std::size_t>(coalesced_dtype(each.call))];
    if (target == nullptr || (target->piece_bytes() + *bytes) * pieces_in(each.call, size) >
                                 tuning::kLargestCoalescedCall) {
      fewer.push_back({.coalesced = std::make_shared<CoalescedCall>()});
      target = fewer.back().coalesced.get();
    }
    target->add(std::move(each.call), *bytes);
    room = std::max(room, target->room(size));
  }
  const auto memory = std::make_shared<Bytes>(room);
  for (ValidatedCall& each : fewer) {
    if (!each.coalesced) continue;
    each.call = each.coalesced->combined(memory, size);
    compute_signature(each, rank, size, isa);
  }
  return fewer;
}

}  // namespace

void CoalescedCall::add(Call&& member, std::size_t bytes) {
  members_.push_back(std::move(member));
  piece_bytes_ += bytes;
}

// An all_reduce works in place.
std::size_t CoalescedCall::output_offset(int size) const {
  const Traits& traits = members_.front().traits();
  if (traits.input == traits.output) return 0;
  return round_up(pieces_in(traits.input, size) * piece_bytes_, kCacheLine);
}

std::size_t CoalescedCall::room(int size) const {
  return output_offset(size) + pieces_in(members_.front().traits().output, size) * piece_bytes_;
}

Call CoalescedCall::combined(std::shared_ptr<Bytes> memory, int size) {
  memory_ = std::move(memory);
  size_ = size;
  const Call& first = members_.front();
  const DType dtype = coalesced_dtype(first);
  const auto side = [&](Form form, std::size_t offset) {
    const std::size_t count = pieces_in(form, size) * piece_bytes_ / item_size(dtype);
    return Array(memory_->data() + offset, count, dtype).flattened();
  };
  return {first.collective,
          side(first.traits().input, 0),
          side(first.traits().output, output_offset(size)),
          first.reduction,
          first.root,
          first.timeout};
}

/// Calls visit(region, its address in `memory`). A rank's piece is its pieces of all the members.
template <class Visit>
void CoalescedCall::for_each_part(Form form, Pieces Call::*side, std::byte* memory,
                                  Visit&& visit) const {
  for (const Call& member : members_) {
    std::size_t bytes = 0;
    for_each_region(form, member.*side, size_, [&](int rank, const Region& region) {
      visit(region, memory + rank * piece_bytes_);
      bytes = region.bytes();
    });
    memory += bytes;
  }
}

void CoalescedCall::load() {
  for_each_part(members_.front().traits().input, &Call::input, memory_->data(),
                [](const Region& input, std::byte* to) { input.read(0, input.bytes(), to); });
  loaded_ = true;
}

void CoalescedCall::unload(Undo* undo) {
  if (!std::exchange(loaded_, false)) return;
  for_each_part(members_.front().traits().output, &Call::output,
                memory_->data() + output_offset(size_),
                [&](const Region& output, const std::byte* from) {
                  if (undo != nullptr) undo->save(output);
                  output.write(0, output.bytes(), from);
                });
}

std::vector<ValidatedCall> coalesce(std::vector<ValidatedCall> calls, Results results, int rank,
                                    int size, Isa isa) {
  const bool together = results == Results::reduced_together;
  std::shared_ptr<TemporaryOutputs> temporaries =
      together ? TemporaryOutputs::for_reducing_together(calls)
               : TemporaryOutputs::for_aliases(calls, rank, size);
  if (calls.size() > 1) {
    Signature all{.digest = together ? 1U : 2U};
    std::string listed;
    for (const ValidatedCall& each : calls) {
      all.digest = mix(all.digest, each.signature.digest);
      all.checksum = all.checksum * 3 + each.signature.checksum;
      const Array& array = first_array(each.call.input);
      listed.append(listed.empty() ? "" : ", ").append(std::to_string(array.count()));
      listed.append(" of ").append(ItemType::of(array).text());
      listed.append(uneven_pieces_text(each.call.output.list()));
    }
    if (together) listed += ", to be reduced together";
    const Traits& traits = calls.front().call.traits();
    if (!traits.pairwise && traits.root_side == RootSide::neither)
      calls = coalesce_small_calls(std::move(calls), rank, size, isa);
    ValidatedCall& first = calls.front();
    first.signature = {all.digest, all.checksum, first.signature.aux};
    first.batch = std::move(listed);
  }
  if (temporaries) calls.back().temporary_outputs = std::move(temporaries);
  return calls;
}

}  // namespace closeranks::internal
