#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "collectives/call.hpp"

namespace closeranks::internal {

/// What is remembered of a call.
struct CallRecord {
  enum class Kind : std::uint8_t { collective, send, recv };

  static CallRecord of(Collective collective, const Array& array) {
    return {
        0, array.count() * array.item_size(), 0, 0, Kind::collective, collective, array.dtype()};
  }
  /// Its bytes are those of the input, or of the output on a rank that has no input.
  static CallRecord of(const Call& call, int rank);
  static CallRecord of_transfer(Kind kind, const Array& array, int peer, std::int64_t tag) {
    return {0, array.count() * array.item_size(), tag, peer, kind, {}, array.dtype()};
  }

  /// Whether it is the barrier that ends the forming of a communicator, which no user called.
  bool internal() const { return kind == Kind::collective && collective == Collective::init; }
  const char* name() const;
  /// Such as "#7 all_reduce(1024 float32)" or "recv(8 int64 from rank 1, tag 3)". With `members`,
  /// the peer goes by its id.
  std::string text(const std::vector<int>& members = {}) const;
  /// The same, less whatever may differ among the ranks of a collective.
  std::string common_text() const;

  /// A collective's turn on its communicator, from 1. It is the same on all ranks.
  std::uint64_t number = 0;
  std::uint64_t bytes = 0;
  std::int64_t tag = 0;
  std::int32_t peer = 0;
  Kind kind = Kind::collective;
  Collective collective = Collective::init;
  DType dtype = DType::opaque;
  bool failed = false;
};

}  // namespace closeranks::internal
