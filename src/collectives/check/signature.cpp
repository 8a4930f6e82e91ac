#include "collectives/check/signature.hpp"

#include <algorithm>
#include <bit>

#include "base/dtype.hpp"
#include "base/hash.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "collectives/check/validate.hpp"

namespace closeranks::internal {
namespace {

std::uint64_t shape_digest(const Region& region) {
  std::uint64_t state = 0;
  for (int dim = 0; dim < region.ndim(); ++dim) state = mix(state, region.extent(dim));
  return state;
}

}  // namespace

void compute_signature(ValidatedCall& validated, int rank, int size, Isa isa) {
  const Call& call = validated.call;
  const Traits& traits = call.traits();
  validate(call, rank, size);
  const Array& array = first_array(call.input_form(rank) == Form::none ? call.output : call.input);

  Signature& signature = validated.signature;
  signature.digest = digest_of(call.collective, array, call.reduction.op, call.root);
  if (call.wire != Wire::none)
    signature.digest = mix(signature.digest, static_cast<int>(call.wire));
  if (!call.purpose.empty()) signature.digest = mix(signature.digest, hash_text(call.purpose));
  if (traits.input == Form::pieces || traits.output == Form::pieces) {
    const auto shapes_of = [size](Form form, const Pieces& pieces) {
      return [size, form, &pieces](const auto& visit) {
        for_each_region(form, pieces, size, [&](int index, const Region& region) {
          visit(index, shape_digest(region));
        });
      };
    };
    // Only the root of a gather or a scatter knows the axis.
    const int axis = traits.root_side != RootSide::neither
                         ? 0
                         : axis_of(traits.input == Form::pieces ? call.input : call.output);
    sign_pieces(signature, traits, axis, rank, call.root,
                shapes_of(call.input_form(rank), call.input),
                shapes_of(call.output_form(rank), call.output));
  } else {
    signature.digest = mix(signature.digest, array.count());
  }

  if (call.custom) {
    signature.digest = mix(signature.digest, call.custom->digest());
    signature.aux = call.custom->aux();
  }
  if (!traits.reduces) {
    for_each_region(call.input_form(rank), call.input, size,
                    [&](int /*rank*/, const Region& piece) {
                      signature.aux = std::max<std::uint64_t>(signature.aux, piece.bytes());
                    });
    return;
  }
  signature.aux = std::bit_cast<std::uint64_t>(call.reduction.factor);
  validated.kernel = find_reduce_kernel(isa, array.dtype(), call.reduction.op);
  if (validated.kernel == nullptr) {
    throw TypeError(concat("op '", name_of(call.reduction.op), "' is not defined on ",
                           ItemType::of(array).text()));
  }
}

void reject(ValidatedCall& validated, const std::string& reason) {
  validated.call = {validated.call.collective};
  validated.signature = {0, 1, 0};
  validated.rejection = reason.empty() ? "unknown cause" : reason;
}

}  // namespace closeranks::internal
