#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.hpp"
#include "collectives/context.hpp"
#include "numerics/wire_codec.hpp"

// What dispatch and combine share. Both go through the tokens a window at a time, so their scratch
// memory does not grow with the batch.
namespace closeranks::internal {

/// The rows of a matrix as they travel: as they are, or encoded.
class RowFormat {
 public:
  /// Throws std::invalid_argument for a bad `wire`.
  RowFormat(Isa isa, DType dtype, std::size_t hidden, Wire wire);

  DType dtype() const { return dtype_; }
  std::size_t hidden() const { return hidden_; }
  bool encoded() const { return codec_.has_value(); }
  std::size_t plain_bytes() const { return hidden_ * item_size(dtype_); }
  std::size_t bytes() const { return encoded() ? WireCodec::bytes(hidden_) : plain_bytes(); }
  /// How many tokens make a window, if each has up to `rows_per_token` in scratch memory.
  std::size_t window(std::size_t rows_per_token) const;

  std::uint64_t digest() const;
  std::map<std::string, std::string> fields() const;

  /// Where the row is in its travelling form: in `matrix` itself, or at `room`, which then moves
  /// on.
  const std::byte* prepare(const Region& matrix, std::size_t row, std::byte*& room);
  void decode(const std::byte* row, std::byte* plain) const;

 private:
  DType dtype_;
  std::size_t hidden_;
  Wire wire_;
  std::optional<WireCodec> codec_;
  Bytes contiguous_;
};

/// The rows for each rank.
using RowLists = std::vector<std::vector<const std::byte*>>;

/// These two fill `incoming[r]` with the rows that rank r lists for this one: the first for the
/// other ranks of this host, the second for remote ones, which takes `room` for what it sends.
/// With `lend`, if one step is enough, `incoming[r]` instead becomes a view of r's slot, which
/// lasts until the next step.
Task pass_rows_on_host(CollectiveContext& context, std::size_t row_bytes, const RowLists& outgoing,
                       std::vector<Region>& incoming, bool lend);
void start_rows_between_hosts(CollectiveContext& context, std::size_t row_bytes,
                              const RowLists& outgoing, const std::vector<Region>& incoming,
                              std::byte*& room);

}  // namespace closeranks::internal
