#include "collectives/check/validate.hpp"

#include <stdexcept>

#include "base/dtype.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "numerics/wire_codec.hpp"

namespace closeranks::internal {
namespace {

template <class... Parts>
[[noreturn, gnu::noinline, gnu::cold]] void refuse(const Parts&... parts) {
  throw std::invalid_argument(concat(parts...));
}

template <class Visit>
void for_each_array(Form form, const Pieces& pieces, Visit&& visit) {
  if (form == Form::none) return;
  if (pieces.list().empty()) visit(pieces.whole());
  for (const Array& array : pieces.list()) visit(array);
}

void validate_side(Form form, const Pieces& pieces, int size, const char* role) {
  if (form == Form::array) validate_array(pieces.whole(), role);
  if (form == Form::pieces) validate_pieces(pieces, size, role);
}

void validate_dtypes(const Call& call, Form input, Form output) {
  const Array& first = first_array(input == Form::none ? call.output : call.input);
  const auto compare = [&](const Array& array) {
    if (ItemType::of(array) == ItemType::of(first)) return;
    throw TypeError(concat("the arrays must have one dtype, but got ", ItemType::of(first).text(),
                           " and ", ItemType::of(array).text()));
  };
  for_each_array(input, call.input, compare);
  for_each_array(output, call.output, compare);
}

Region own_region(Form form, const Pieces& pieces, int rank, int size) {
  Region own;
  for_each_region(form, pieces, size, [&](int owner, const Region& region) {
    if (form == Form::array || owner == rank) own = region;
  });
  return own;
}

bool same_shape(const Region& left, const Region& right) {
  if (left.ndim() != right.ndim()) return false;
  for (int dim = 0; dim < left.ndim(); ++dim) {
    if (left.extent(dim) != right.extent(dim)) return false;
  }
  return true;
}

void validate_own_sizes(const Call& call, int rank, int size) {
  const Traits& traits = call.traits();
  if (traits.input == Form::array && traits.output == Form::array) {
    const std::size_t given = call.input.whole().count();
    const std::size_t room = call.output.whole().count();
    if (given != room) refuse("the input has ", given, " elements but the output has ", room);
    return;
  }
  const Region given = own_region(traits.input, call.input, rank, size);
  const Region room = own_region(traits.output, call.output, rank, size);
  if (!same_shape(given, room)) {
    refuse("this rank's own piece has shape ", shape_text(given.shape()), " in the input but ",
           shape_text(room.shape()), " in the output");
  }
}

void validate_wire(const Call& call, const Array& array) {
  validate_wire_format(call.wire);
  if (call.traits().root_side == RootSide::output || call.collective == Collective::scatter) {
    throw std::invalid_argument(concat(call.traits().name, " takes no wire format"));
  }
  if (!WireCodec::takes(array.dtype())) {
    throw TypeError(concat("wire='", name_of(call.wire),
                           "' needs float32, bfloat16 or float16, not ",
                           ItemType::of(array).text()));
  }
  const Op op = call.reduction.op;
  if (op != Op::sum && op != Op::avg && op != Op::premul_sum) {
    throw std::invalid_argument(concat("wire='", name_of(call.wire),
                                       "' needs op sum, avg or premul_sum, not ", name_of(op)));
  }
}

}  // namespace

std::string shape_text(const std::vector<std::int64_t>& shape) {
  return concat("(", join(shape), shape.size() == 1 ? ",)" : ")");
}

void validate_array(const Array& array, const char* role) {
  if (!array.present()) refuse("the ", role, " is missing, or its elements have no size");
  for (const Array::Axis& axis : array.axes()) {
    if (axis.extent < 0) refuse("the ", role, " has the negative extent ", axis.extent);
  }
  std::int64_t bytes = 0;
  if (__builtin_mul_overflow(array.count(), array.item_size(), &bytes)) {
    refuse("the ", role, " has more bytes than fit in 63 bits");
  }
  if (array.data() == nullptr && array.count() != 0) refuse("the ", role, " has no memory");
}

void validate_writable(const Array& array) {
  if (!array.writable()) refuse("the output is read-only");
  if (!array.contiguous() && Region(array).may_overlap_itself()) {
    refuse("elements of the output share memory, as in an expanded view; pass a copy");
  }
}

void validate_rank(int rank, int size, const char* role) {
  if (rank < 0 || rank >= size) refuse(role, " is ", rank, ", but the ranks are 0 to ", size - 1);
}

void validate_wire_format(Wire wire) {
  if (wire > kLastWire) refuse("wire is not one of the 8-bit formats");
}

void validate_timeout(std::chrono::duration<double> timeout) {
  if (!(timeout.count() >= 0)) refuse("timeout is ", timeout.count(), "; it must be 0 s or more");
}

void validate_splits(const std::vector<std::int64_t>& splits, int size) {
  if (std::ssize(splits) != size) refuse("got ", splits.size(), " splits for ", size, " ranks");
  std::int64_t total = 0;
  for (const std::int64_t split : splits) {
    if (split < 0) refuse("splits must not be negative, but got [", join(splits), "]");
    if (__builtin_add_overflow(total, split, &total)) refuse("the sum of the splits overflows");
  }
}

int validate_dim(int dim, int ndim) {
  if (dim < -ndim || dim >= ndim) refuse("dim is ", dim, ", but the array has ", ndim, " dims");
  return dim < 0 ? dim + ndim : dim;
}

void validate_pieces(const Pieces& pieces, int size, const char* role) {
  for_each_array(Form::pieces, pieces, [&](const Array& array) { validate_array(array, role); });
  if (!pieces.list().empty()) {
    if (std::ssize(pieces.list()) == size) return;
    refuse("the ", role, " lists ", pieces.list().size(), " arrays for ", size, " ranks");
  }
  const Region whole(pieces.whole());
  const int axis = validate_dim(pieces.dim(), whole.ndim());
  const std::int64_t extent = whole.extent(axis);
  if (pieces.splits().empty()) {
    if (extent % size == 0) return;
    refuse("the ", role, "'s extent of ", extent, " along dim ", axis, " does not divide among ",
           size, " ranks; pad it or give splits");
  }
  validate_splits(pieces.splits(), size);
  std::int64_t total = 0;
  for (const std::int64_t split : pieces.splits()) total += split;
  if (total != extent) {
    refuse("the splits [", join(pieces.splits()), "] add up to ", total, ", but the ", role,
           " has ", extent, " along dim ", axis);
  }
}

void validate(const Call& call, int rank, int size) {
  if (call.timeout) validate_timeout(*call.timeout);
  validate_rank(call.root, size, "root");
  const Form input = call.input_form(rank);
  const Form output = call.output_form(rank);
  if (input == Form::none && output == Form::none) return;
  validate_side(input, call.input, size, "input");
  validate_side(output, call.output, size, "output");
  validate_dtypes(call, input, output);
  if (input != Form::none && output != Form::none) validate_own_sizes(call, rank, size);
  if (call.wire != Wire::none) validate_wire(call, first_array(call.output));
  const bool never_written = call.wire == Wire::none && call.collective == Collective::broadcast &&
                             rank == call.root &&
                             Region(call.input.whole()).same_as(Region(call.output.whole()));
  if (!never_written) for_each_array(output, call.output, validate_writable);
}

}  // namespace closeranks::internal
