#include "parallel/experts/row_transfer.hpp"

#include <algorithm>

#include "base/hash.hpp"
#include "base/text.hpp"
#include "collectives/check/validate.hpp"
#include "collectives/shm/lanes.hpp"
#include "collectives/tuning.hpp"

namespace closeranks::internal {
namespace {

/// Copies a range of the rows, taken as one run of bytes.
void read_rows(const std::vector<const std::byte*>& rows, std::size_t row_bytes, std::size_t offset,
               std::size_t limit, std::byte* to) {
  const std::size_t end = std::min(offset + limit, rows.size() * row_bytes);
  while (offset < end) {
    const std::size_t within = offset % row_bytes;
    const std::size_t bytes = std::min(row_bytes - within, end - offset);
    copy_bytes(to, rows[offset / row_bytes] + within, bytes);
    to += bytes;
    offset += bytes;
  }
}

}  // namespace

RowFormat::RowFormat(Isa isa, DType dtype, std::size_t hidden, Wire wire)
    : dtype_(dtype), hidden_(hidden), wire_(wire) {
  validate_wire_format(wire);
  if (wire != Wire::none) codec_.emplace(isa, wire);
}

std::size_t RowFormat::window(std::size_t rows_per_token) const {
  return std::clamp<std::size_t>(tuning::kWindowScratch / (bytes() * rows_per_token + 1), 1,
                                 tuning::kMostTokensPerWindow);
}

std::uint64_t RowFormat::digest() const {
  return mix(mix(hidden_, static_cast<int>(dtype_)), static_cast<int>(wire_));
}

std::map<std::string, std::string> RowFormat::fields() const {
  return {{"dtype", concat(name_of(dtype_))},
          {"hidden size", concat(hidden_)},
          {"wire", concat(name_of(wire_))}};
}

const std::byte* RowFormat::prepare(const Region& matrix, std::size_t row, std::byte*& room) {
  const std::size_t offset = row * plain_bytes();
  if (!encoded() && matrix.contiguous()) return matrix.at(offset);
  if (!encoded()) {
    matrix.read(offset, plain_bytes(), room);
  } else if (matrix.contiguous()) {
    codec_->encode(dtype_, matrix.at(offset), hidden_, room);
  } else {
    contiguous_.resize(plain_bytes());
    matrix.read(offset, plain_bytes(), contiguous_.data());
    codec_->encode(dtype_, contiguous_.data(), hidden_, room);
  }
  return std::exchange(room, room + bytes());
}

void RowFormat::decode(const std::byte* row, std::byte* plain) const {
  codec_ ? codec_->decode(row, hidden_, dtype_, plain) : copy_bytes(plain, row, plain_bytes());
}

Task pass_rows_on_host(CollectiveContext& context, std::size_t row_bytes, const RowLists& outgoing,
                       std::vector<Region>& incoming, bool lend) {
  Slots& slots = context.slots();
  if (slots.size() == 1) co_return;
  const std::vector<int>& host_ranks = context.topology().host_ranks();
  const Lanes lanes(slots);
  const std::size_t lane = lanes.width();
  std::size_t longest = 0;
  for (const int rank : host_ranks) {
    if (rank != context.rank()) longest = std::max(longest, outgoing[rank].size() * row_bytes);
  }
  std::size_t offset = 0;
  do {
    for (int local = 0; local < slots.size(); ++local) {
      if (local == slots.rank()) continue;
      read_rows(outgoing[host_ranks[local]], row_bytes, offset, lane, lanes.to(local));
    }
    co_await context.step_with(longest);
    for (int local = 0; local < slots.size(); ++local) {
      longest = std::max<std::size_t>(longest, slots.stamp(local)[0]);
    }
    for (int local = 0; local < slots.size(); ++local) {
      if (local == slots.rank()) continue;
      Region& piece = incoming[host_ranks[local]];
      const std::byte* from = lanes.from(local);
      if (lend && longest <= lane) {
        piece = Region(const_cast<std::byte*>(from), piece.bytes());
      } else {
        piece.write(offset, piece.clip(offset, lane), from);
      }
    }
    offset += lane;
  } while (offset < longest);
}

void start_rows_between_hosts(CollectiveContext& context, std::size_t row_bytes,
                              const RowLists& outgoing, const std::vector<Region>& incoming,
                              std::byte*& room) {
  NetTransfers& net = context.net();
  for (int shift = 1; shift < context.size(); ++shift) {
    const int other = (context.rank() + shift) % context.size();
    if (context.topology().is_local(other)) continue;
    if (incoming[other].bytes() != 0) net.expect(other, incoming[other]);
    const Region piece(room, outgoing[other].size() * row_bytes);
    if (piece.bytes() == 0) continue;
    read_rows(outgoing[other], row_bytes, 0, piece.bytes(), room);
    net.send(other, piece);
    room += piece.bytes();
  }
}

}  // namespace closeranks::internal
