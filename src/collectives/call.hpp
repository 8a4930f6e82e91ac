#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "base/region.hpp"
#include "closeranks/array.hpp"
#include "closeranks/types.hpp"
#include "collectives/custom_collective.hpp"

namespace closeranks::internal {

enum class Collective : std::uint8_t {
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  gather,
  scatter,
  reduce_scatter,
  all_to_all,
  barrier,
  init,
  split,
  agree,
  grow,
  dispatch,
  combine,
  rebalance,
};

/// What one side of a collective, its input or its output, consists of.
enum class Form : std::uint8_t { none, array, pieces };
/// The side that only the root has, if any.
enum class RootSide : std::uint8_t { neither, input, output };

struct Traits {
  const char* name;
  Form input;
  Form output;
  RootSide root_side;
  bool reduces;
  /// No rank knows all the sizes, so each sender's are checked against its receivers'.
  bool pairwise;
};

inline constexpr auto kTraits = std::to_array<Traits>({
    {"all_reduce", Form::array, Form::array, RootSide::neither, true, false},
    {"reduce", Form::array, Form::array, RootSide::output, true, false},
    {"broadcast", Form::array, Form::array, RootSide::input, false, false},
    {"all_gather", Form::array, Form::pieces, RootSide::neither, false, false},
    {"gather", Form::array, Form::pieces, RootSide::output, false, true},
    {"scatter", Form::pieces, Form::array, RootSide::input, false, true},
    {"reduce_scatter", Form::pieces, Form::array, RootSide::neither, true, false},
    {"all_to_all", Form::pieces, Form::pieces, RootSide::neither, false, true},
    {"barrier", Form::none, Form::none, RootSide::neither, false, false},
    {"init", Form::none, Form::none, RootSide::neither, false, false},
    {"split", Form::array, Form::pieces, RootSide::neither, false, false},
    {"agree", Form::array, Form::pieces, RootSide::neither, false, false},
    {"grow", Form::array, Form::pieces, RootSide::neither, false, false},
    {"dispatch", Form::none, Form::none, RootSide::neither, false, false},
    {"combine", Form::none, Form::none, RootSide::neither, false, false},
    {"rebalance", Form::array, Form::pieces, RootSide::neither, false, false},
});

constexpr const Traits& traits_of(Collective collective) {
  return kTraits[static_cast<std::size_t>(collective)];
}

/// One rank's arguments to a collective. A side of Form::array is the `whole()` of its Pieces.
struct Call {
  Collective collective;
  Pieces input;
  Pieces output;
  Reduction reduction;
  int root = 0;
  std::optional<std::chrono::duration<double>> timeout;
  Wire wire = Wire::none;
  std::shared_ptr<CustomCollective> custom;  ///< For dispatch and combine.
  /// What a framework makes the call for, such as a backward pass. All ranks must give the same
  /// text, which must outlive the call. It is empty for the program's own call on one array.
  std::string_view purpose;

  /// Whether its data starts to move only after the check, on one host as across hosts.
  bool runs_after_check() const { return wire != Wire::none || custom; }

  const Traits& traits() const { return traits_of(collective); }
  Form input_form(int rank) const {
    return traits().root_side == RootSide::input && rank != root ? Form::none : traits().input;
  }
  Form output_form(int rank) const {
    return traits().root_side == RootSide::output && rank != root ? Form::none : traits().output;
  }
};

/// A call with no wire format, timeout or purpose, whose pieces are equal slices along the first
/// dim.
struct PlainCall {
  Collective collective;
  const Array& input;
  const Array& output;
  Reduction reduction;
  int root = 0;
};

inline bool is_plain(const Pieces& pieces) {
  return pieces.dim() == 0 && pieces.splits().empty() && pieces.list().empty();
}

inline const Array& first_array(const Pieces& pieces) {
  return pieces.list().empty() ? pieces.whole() : pieces.list().front();
}

inline int axis_of(const Pieces& pieces) {
  return pieces.dim() < 0 ? pieces.dim() + Region(pieces.whole()).ndim() : pieces.dim();
}

/// Calls visit(rank, region) for each rank's piece, or visit(0, region) for a plain array.
template <class Visit>
void for_each_region(Form form, const Pieces& pieces, int size, Visit&& visit) {
  if (form == Form::array) {
    visit(0, Region(pieces.whole()));
  } else if (form == Form::pieces && !pieces.list().empty()) {
    for (int rank = 0; rank < size; ++rank) visit(rank, Region(pieces.list()[rank]));
  } else if (form == Form::pieces) {
    const int axis = axis_of(pieces);
    const std::int64_t even = Region(pieces.whole()).extent(axis) / size;
    std::int64_t start = 0;
    for (int rank = 0; rank < size; ++rank) {
      const std::int64_t extent = pieces.splits().empty() ? even : pieces.splits()[rank];
      visit(rank, Region(pieces.whole(), axis, start, extent));
      start += extent;
    }
  }
}

}  // namespace closeranks::internal
