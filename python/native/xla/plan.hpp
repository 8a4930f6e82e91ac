#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/dtype.hpp"
#include "collectives/call.hpp"
#include "runtime/communicator_impl.hpp"

namespace closeranks::python {

/// A collective, less its buffers, as it is compiled into an XLA program.
struct XlaPlan {
  std::vector<std::int64_t> encode() const;
  static XlaPlan decode(std::span<const std::int64_t> words);

  /// A dense, row-major array of the plan's elements.
  Array view(void* data, std::span<const std::int64_t> shape) const;
  internal::Call call(const Array& input, const Array& output) const;

  std::int64_t communicator = 0;  ///< A number from XlaCommunicator::enrol.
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
  std::vector<char> context;
};

/// Holds a communicator for the length of one call. A compiled program may outlive it, and so
/// names it by a number that is never used again.
class XlaCommunicator {
 public:
  /// The same number each time for one engine.
  static std::int64_t enrol(const std::shared_ptr<internal::CommunicatorImpl>& impl);
  /// Zero if it was never enrolled.
  static std::int64_t number_of(const internal::CommunicatorImpl& impl);
  /// Null if it is closed or dropped.
  static std::shared_ptr<internal::CommunicatorImpl> find(std::int64_t number);
  /// Breaks those that are in a call now.
  static void interrupt_all();

  /// Throws if it is closed or dropped.
  explicit XlaCommunicator(std::int64_t number) : XlaCommunicator(find(number)) {}
  explicit XlaCommunicator(std::shared_ptr<internal::CommunicatorImpl> impl);
  XlaCommunicator(const XlaCommunicator&) = delete;
  XlaCommunicator& operator=(const XlaCommunicator&) = delete;
  ~XlaCommunicator();

  internal::CommunicatorImpl* operator->() const { return impl_.get(); }
  internal::CommunicatorImpl& operator*() const { return *impl_; }

 private:
  std::shared_ptr<internal::CommunicatorImpl> impl_;
};

}  // namespace closeranks::python
