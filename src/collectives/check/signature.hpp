#pragma once

#include <cstdint>
#include <string>

#include "base/hash.hpp"
#include "base/settings.hpp"
#include "collectives/call.hpp"
#include "numerics/reduce.hpp"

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

/// The term of Signature::checksum for a piece whose extents mix to `shape`.
inline std::uint64_t transfer_term(int source, int destination, std::uint64_t shape) {
  return mix(mix(shape, source), destination);
}

class CoalescedCall;
class TemporaryOutputs;

/// What becomes of the results of a batch. Only all_reduce calls of one dtype and count, by an op
/// that takes no factor or average, can be reduced together.
enum class Results : std::uint8_t { separate, reduced_together };

/// A call that is ready to take its turn.
struct ValidatedCall {
  Call call;
  Signature signature;
  ReduceKernel kernel = nullptr;
  bool blocking = false;
  std::string batch;  ///< If it is the first of several that stand or fall together: what they are.
  std::string rejection;                     ///< If not empty: why this rank cannot make the call.
  std::shared_ptr<CoalescedCall> coalesced;  ///< Set if it stands for several small calls.
  std::shared_ptr<TemporaryOutputs>
      temporary_outputs;  ///< Only the last call of a batch may have it.
};

/// Fills in the signature and the kernel. Throws std::invalid_argument for a bad call.
void compute_signature(ValidatedCall& validated, int rank, int size, Isa isa);

/// Makes the call one with which no rank agrees.
void reject(ValidatedCall& validated, const std::string& reason);

}  // namespace closeranks::internal
