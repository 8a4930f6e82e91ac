#pragma once

#include <memory>
#include <vector>

#include "base/serialize.hpp"
#include "collectives/check/signature.hpp"

namespace closeranks::internal {

/// Temporary outputs for the calls of a batch. The caller's outputs get their values when the whole
/// batch has succeeded. So every call reads its input as it was before the batch, and whether
/// arrays share memory is no concern of the other ranks. Outputs are written in Gloo's order: as
/// listed, but in an all_gather rank by rank.
class TemporaryOutputs {
 public:
  /// Redirects the outputs that may overlap another output or another call's input. Null if none
  /// do.
  static std::shared_ptr<TemporaryOutputs> for_aliases(std::vector<ValidatedCall>& calls, int rank,
                                                       int size);
  /// Redirects the outputs of all_reduce calls of one dtype and count. Each output gets the
  /// reduction of all the results.
  static std::shared_ptr<TemporaryOutputs> for_reducing_together(std::vector<ValidatedCall>& calls);

  void write_outputs();

 private:
  /// Some bytes of an output. All of one round are written before any of the next.
  struct Part {
    int round;
    std::size_t output;
    std::size_t offset;
    std::size_t bytes;
  };

  /// The output is written in equal parts, in `rounds` rounds from `first_round` on.
  Array redirect(const Array& output, int first_round = 0, int rounds = 1);

  std::vector<Array> outputs_;
  std::vector<Bytes> results_;
  std::vector<Part> parts_;
  /// These two are set if the results are to be reduced together.
  ReduceKernel kernel_ = nullptr;
  std::vector<const std::byte*> sources_;
};

/// Whether the call's output is a list in which arrays may share memory. Only a batch stages those.
bool outputs_may_alias(const Call& call);

}  // namespace closeranks::internal
