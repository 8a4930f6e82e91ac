#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "api/internal.hpp"

namespace closeranks::python {

/// A collective, less its buffers, as it is compiled into an XLA program.
struct XlaPlan {
  std::vector<std::int64_t> encode() const;
  static XlaPlan decode(std::span<const std::int64_t> words);

  internal::Call call(const Array& input, const Array& output) const;

  std::uint64_t communicator = 0;  ///< Its serial number.
  internal::Collective collective = internal::Collective::barrier;
  internal::ItemType item{};
  Reduction reduction;
  Wire wire = Wire::none;
  int dim = 0;
  int root = 0;
  std::optional<Seconds> timeout;
  std::vector<std::int64_t> input_splits;
  std::vector<std::int64_t> output_splits;
  std::optional<std::vector<int>> elastic_table;
  std::string purpose;
};

}  // namespace closeranks::python
