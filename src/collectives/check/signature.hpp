#pragma once

#include <cstdint>
#include <string>

#include "base/hash.hpp"
#include "base/settings.hpp"
#include "collectives/call.hpp"
#include "numerics/reduce.hpp"
#include "transport/shm/slots.hpp"

namespace closeranks::internal {

/// A call, digested so that it fits beside the flag of the first step. The ranks agree if all have
/// the same `digest` and their `checksum`s add up to zero.
struct Signature {
  std::uint64_t digest = 0;
  /// A term for each piece sent, less a term for each piece expected.
  std::uint64_t checksum = 0;
  /// Not compared. For a reduction, the bits of this rank's factor; else its largest piece's bytes.
  std::uint64_t aux = 0;
};

/// The part of Signature::digest that does not depend on sizes.
inline std::uint64_t digest_of(Collective collective, const Array& array, Op op, int root) {
  const std::uint64_t kinds = static_cast<std::uint64_t>(collective) << 56 |
                              static_cast<std::uint64_t>(array.dtype()) << 48 |
                              static_cast<std::uint64_t>(op) << 40 | array.label();
  return mix(mix(array.item_size(), kinds), root);
}

/// Adds the pieces of a call that is cut along `axis`. inputs(visit) and outputs(visit) must call
/// visit(index, digest of its shape) for each region of that side. The fast path shares this code.
template <class Inputs, class Outputs>
void sign_pieces(Signature& signature, const Traits& traits, int axis, int rank, int root,
                 const Inputs& inputs, const Outputs& outputs) {
  signature.digest = mix(signature.digest, axis);
  if (!traits.pairwise) {
    const auto add = [&](int /*index*/, std::uint64_t shape) {
      signature.digest = mix(signature.digest, shape);
    };
    return traits.input == Form::pieces ? inputs(add) : outputs(add);
  }
  inputs([&](int index, std::uint64_t shape) {
    signature.checksum += mix(mix(shape, rank), traits.input == Form::array ? root : index);
  });
  outputs([&](int index, std::uint64_t shape) {
    signature.checksum -= mix(mix(shape, traits.output == Form::array ? root : index), rank);
  });
}

/// On one host, after a call's first step: whether all ranks' signatures agree with `own`. Also
/// calls visit(rank, aux) for each other rank.
template <class Visit>
bool all_agree(const Slots& slots, const Signature& own, const Visit& visit) {
  std::uint64_t differences = 0;
  std::uint64_t sum = own.checksum;
  for (int rank = 0; rank < slots.size(); ++rank) {
    if (rank == slots.rank()) continue;
    const auto [digest, checksum, aux] = slots.stamp(rank);
    differences |= digest ^ own.digest;
    sum += checksum;
    visit(rank, aux);
  }
  return differences == 0 && sum == 0;
}

class CoalescedCall;
class TemporaryOutputs;

/// What becomes of the results of a batch. Only all_reduce calls of one dtype and count, by an op
/// that takes no factor or average, can be reduced together.
enum class Results : std::uint8_t { separate, reduced_together };

/// A call that is ready to be queued.
struct ValidatedCall {
  Call call;
  Signature signature;
  ReduceKernel kernel = nullptr;
  bool blocking = false;
  std::string batch;      ///< In the first call of a batch: what its calls are, for errors.
  std::string rejection;  ///< If not empty: why this rank cannot make the call.
  std::shared_ptr<CoalescedCall> coalesced;  ///< Set if it stands for several small calls.
  std::shared_ptr<TemporaryOutputs>
      temporary_outputs;  ///< Only the last call of a batch may have it.
};

/// Fills in the signature and the kernel. Throws std::invalid_argument for a bad call.
void compute_signature(ValidatedCall& validated, int rank, int size, Isa isa);

/// Makes the call one with which no rank agrees.
void reject(ValidatedCall& validated, const std::string& reason);

}  // namespace closeranks::internal
