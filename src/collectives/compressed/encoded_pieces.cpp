#include "collectives/compressed/encoded_pieces.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kStridedAtOnce = 32 * WireCodec::kBlock;

}  // namespace

EncodedPieces::EncodedPieces(const CollectiveContext& context, std::byte* memory, std::size_t bytes)
    : dtype_(typical_array(context).dtype()),
      item_size_(typical_array(context).item_size()),
      codec_(context.isa(), context.call().wire),
      memory_{memory, memory + bytes / 2} {}

std::vector<Region>& EncodedPieces::lay_out(std::size_t round, std::vector<Region> values) {
  std::vector<Region>& regions = encoded(round);
  regions.clear();
  std::byte* next = memory_[round % 2];
  for (const Region& piece : values) {
    next += regions.emplace_back(next, WireCodec::bytes(piece.bytes() / item_size_)).bytes();
  }
  values_[round % 2] = std::move(values);
  return regions;
}

void EncodedPieces::encode(std::size_t round, int rank, const Region& values) {
  if (values.bytes() == 0) return;
  const Region& target = encoded(round)[rank];
  if (values.contiguous()) {
    return codec_.encode(dtype_, values.at(0), values.bytes() / item_size_, target.at(0));
  }
  contiguous_.resize(kStridedAtOnce * item_size_);
  for (std::size_t offset = 0; offset < values.bytes(); offset += contiguous_.size()) {
    const std::size_t bytes = values.clip(offset, contiguous_.size());
    values.read(offset, bytes, contiguous_.data());
    codec_.encode(dtype_, contiguous_.data(), bytes / item_size_,
                  target.at(WireCodec::bytes(offset / item_size_)));
  }
}

void EncodedPieces::decode_all(std::size_t round) {
  for (std::size_t rank = 0; rank < encoded(round).size(); ++rank) {
    const Region& source = encoded(round)[rank];
    const Region& values = values_[round % 2][rank];
    if (values.bytes() == 0) continue;
    if (values.contiguous()) {
      codec_.decode(source.at(0), values.bytes() / item_size_, dtype_, values.at(0));
      continue;
    }
    contiguous_.resize(kStridedAtOnce * item_size_);
    for (std::size_t offset = 0; offset < values.bytes(); offset += contiguous_.size()) {
      const std::size_t bytes = values.clip(offset, contiguous_.size());
      codec_.decode(source.at(WireCodec::bytes(offset / item_size_)), bytes / item_size_, dtype_,
                    contiguous_.data());
      values.write(offset, bytes, contiguous_.data());
    }
  }
}

}  // namespace closeranks::internal
