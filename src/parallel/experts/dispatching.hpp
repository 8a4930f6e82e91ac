#pragma once

#include <exception>
#include <memory>

#include "collectives/custom_collective.hpp"
#include "parallel/experts/routing.hpp"
#include "parallel/experts/row_transfer.hpp"

namespace closeranks::internal {

/// What a dispatch leaves on a rank. Nothing but `placement` and the shape of `choices` may be
/// read until the call has ended.
struct Delivery {
  /// Throws the `failure`, or closeranks::Error if a token chose an expert that has no replica.
  void check() const;
  std::size_t blocks_per_row() const {
    return (hidden + WireCodec::kBlock - 1) / WireCodec::kBlock;
  }

  std::shared_ptr<const Placement> placement;
  std::shared_ptr<Choices> choices;
  std::shared_ptr<const Routing> routing;
  DType dtype;  ///< Of `rows`.
  std::size_t hidden;
  bool quantized;  ///< If so, `rows` has a code for each value, and `scales` one for each block.
  std::shared_ptr<std::byte> rows;
  std::vector<float> scales;
  std::exception_ptr failure;  ///< Set if all ranks gave up the call.
};

/// The ranks all-gather their choices, unless the delivery has its routing already. A token then
/// goes once to a proxy on each host that wants it, and from there once to each rank that does.
class Dispatching final : public CustomCollective {
 public:
  Dispatching(Array tokens, RowFormat format, std::shared_ptr<Delivery> delivery)
      : tokens_(std::move(tokens)), format_(std::move(format)), delivery_(std::move(delivery)) {}

  std::uint64_t digest() const override;
  std::map<std::string, std::string> fields() const override;
  std::uint64_t aux() const override { return delivery_->choices->tokens; }
  Task run(CollectiveContext& context, std::uint64_t most_tokens) override;

 private:
  Task find_routing(CollectiveContext& context, std::size_t most_tokens);
  template <class Allocate>
  void allocate(Allocate&& allocate);
  void allocate_for_rows(CollectiveContext& context);
  void prepare_own();
  void plan_between_hosts(const Topology& topology);
  void plan_on_host(const Topology& topology);
  template <class Test>
  void list_rows(int source, Test&& test, std::vector<const std::byte*>& rows);
  template <class Test>
  void make_room(int source, Test&& test);
  void deliver(int source);
  const std::byte*& row_of(int source, std::size_t token) {
    return rows_[source * window_ + token - first_];
  }

  const Array tokens_;
  RowFormat format_;
  const std::shared_ptr<Delivery> delivery_;
  /// Whether the ranks will ask each other if they got their memory. They all choose alike.
  bool large_ = false;
  bool routed_ = false;  ///< Whether the ranks have exchanged their choices, and none had failed.

  // The window of tokens [first_, last_) of every rank.
  int rank_ = 0;
  std::size_t window_ = 0;
  std::size_t first_ = 0;
  std::size_t last_ = 0;
  std::byte* scratch_ = nullptr;
  std::byte* room_ = nullptr;
  std::vector<const std::byte*> rows_;
  RowLists outgoing_;
  std::vector<Region> incoming_;
};

}  // namespace closeranks::internal
