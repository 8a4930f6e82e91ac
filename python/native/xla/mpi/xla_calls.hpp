#pragma once

#include <cstddef>

#include "closeranks/types.hpp"

namespace closeranks::python {

struct XlaGroup;
struct XlaTransfer;

/// What XLA asks of MPI. The Python module implements it and lends it to the MPI library in a
/// capsule, so that the process has one copy of the core. A call that returns false or null has
/// failed, and last_error() tells its thread why.
class XlaCalls {
 public:
  static constexpr const char* kCapsule = "closeranks._native._xla_calls";

  /// These two need the GIL.
  virtual void start() noexcept = 0;
  virtual void finish() noexcept = 0;

  /// XLA ignores a failure here, so there is always a group, whose calls then fail.
  virtual XlaGroup* split(int color, int key) noexcept = 0;
  virtual void release(XlaGroup* group) noexcept = 0;
  /// A null group is the whole job.
  virtual int rank(const XlaGroup* group) noexcept = 0;
  virtual int size(const XlaGroup* group) noexcept = 0;

  /// `count` is that of the smaller array.
  virtual bool all_reduce(XlaGroup& group, const void* input, void* output, std::size_t count,
                          DType dtype, Op op) noexcept = 0;
  virtual bool reduce_scatter(XlaGroup& group, const void* input, void* output, std::size_t count,
                              DType dtype, Op op) noexcept = 0;
  virtual bool all_gather(XlaGroup& group, const void* input, void* output, std::size_t count,
                          DType dtype) noexcept = 0;

  virtual XlaTransfer* send(XlaGroup& group, const void* input, std::size_t count, DType dtype,
                            int destination, int tag) noexcept = 0;
  virtual XlaTransfer* recv(XlaGroup& group, void* output, std::size_t count, DType dtype,
                            int source, int tag) noexcept = 0;
  /// Frees the transfer. Once a call has failed, no transfer of its group touches its array.
  virtual bool wait(XlaTransfer* transfer) noexcept = 0;

  virtual const char* last_error() noexcept = 0;

 protected:
  ~XlaCalls() = default;
};

}  // namespace closeranks::python
