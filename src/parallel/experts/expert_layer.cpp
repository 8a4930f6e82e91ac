#include "parallel/experts/expert_layer.hpp"

#include <algorithm>
#include <numeric>

#include "base/text.hpp"
#include "collectives/check/validate.hpp"
#include "lifecycle/elastic_table.hpp"
#include "parallel/experts/balancing.hpp"
#include "parallel/experts/failures.hpp"
#include "parallel/experts/tables.hpp"

namespace closeranks::internal {
namespace {

/// Among the experts [first, last) of a given placement, and at least 1.
int most_holders(const ExpertOptions& options, int first, int last) {
  std::size_t most = 1;
  if (!options.placement) return 1;
  for (int expert = std::max(first, 0); expert < last && expert < std::ssize(*options.placement);
       ++expert) {
    most = std::max(most, (*options.placement)[expert].size());
  }
  return static_cast<int>(most);
}

ExpertCounts checked_counts(int num_experts, const ExpertOptions& options) {
  const int most_routed = most_holders(options, 0, num_experts);
  const int most_shared = most_holders(options, num_experts, kMostExperts);
  const ExpertCounts counts{
      num_experts, options.replicas.value_or(most_routed), options.shared_experts,
      options.shared_expert_ranks.value_or(
          static_cast<int>(std::int64_t{options.shared_experts} * most_shared))};
  const auto require = [&](const char* name, int value, int lowest) {
    if (value >= lowest && value <= kMostExperts) return;
    throw std::invalid_argument(
        concat(name, " is ", value, ", but must be from ", lowest, " to ", kMostExperts));
  };
  require("num_experts", counts.routed, 1);
  require("replicas", counts.replicas, 1);
  require("shared_experts", counts.shared, 0);
  require("shared_expert_ranks", counts.shared_ranks, counts.shared);
  if (counts.shared == 0 ? counts.shared_ranks != 0 : counts.shared_ranks % counts.shared != 0) {
    throw std::invalid_argument(concat(counts.shared_ranks, " shared ranks do not divide among ",
                                       counts.shared, " shared experts"));
  }
  return counts;
}

void validate_result(const Array& result, const Array& outputs, std::size_t tokens) {
  const auto hidden = static_cast<std::size_t>(outputs.axes()[1].extent);
  require_shape(result, "the result", {tokens, hidden}, "(tokens, hidden)");
  validate_writable(result);
  if (result.dtype() != outputs.dtype()) throw TypeError("the result must have the outputs' dtype");
  if (Region(result).may_overlap(Region(outputs))) {
    throw std::invalid_argument("the result must not overlap the outputs");
  }
}

/// Runs prepare() on all ranks, and has all throw if any of them runs out of memory in it.
template <class Prepare>
void prepare_together(CommunicatorImpl& impl, Prepare&& prepare) {
  auto short_of_memory = impl.prepare_or_reject(Collective::rebalance, Mode::blocking, [&] {
    return std::vector<std::uint8_t>(impl.size());
  });
  std::uint8_t mine = 0;
  try {
    prepare();
  } catch (const std::bad_alloc&) {
    mine = 1;
  }
  impl.run({Collective::rebalance, Array(&mine, 1), short_of_memory}, Mode::blocking);
  std::vector<int> ranks;
  for (int rank = 0; rank < impl.size(); ++rank) {
    if (short_of_memory[rank] != 0) ranks.push_back(rank);
  }
  if (ranks.empty()) return;
  throw Error(out_of_memory_text(Collective::rebalance, ranks), impl.group().ids_of(ranks));
}

struct ExpertsView {
  ExpertCounts counts;
  std::uint64_t placement;  ///< Zero for a rank that knows none.
  std::int64_t held;
};

std::vector<ExpertsView> compare_views(CommunicatorImpl& impl, const ExpertCounts& counts,
                                       const Placement& placement) {
  const ExpertsView mine{counts, placement.copies() == 0 ? 0 : placement.digest(),
                         std::ssize(placement.experts_on(impl.rank()))};
  auto views = impl.prepare_or_reject(Collective::rebalance, Mode::blocking,
                                      [&] { return std::vector<ExpertsView>(impl.size()); });
  impl.run({Collective::rebalance, Array(&mine, 1), views}, Mode::blocking);
  std::uint64_t known = 0;
  for (int rank = 0; rank < impl.size(); ++rank) {
    if (views[rank].counts != views[0].counts) {
      throw Mismatch(concat("rebalance: rank ", rank,
                            " has another num_experts, replicas, "
                            "shared_experts or shared_expert_ranks than rank 0"));
    }
    if (known == 0) known = views[rank].placement;
    if (views[rank].placement == 0 || views[rank].placement == known) continue;
    throw Mismatch(concat("rebalance: rank ", rank,
                          " has another placement than the ranks before it; "
                          "a newcomer must start from one in which no expert has a rank"));
  }
  return views;
}

}  // namespace

const Delivery& BatchState::finished() const {
  if (!work.done()) throw std::invalid_argument("the batch's dispatch has not ended; wait for it");
  work.wait();
  delivery->check();
  return *delivery;
}

BatchState BatchState::without_rows() const {
  const Delivery& whole = finished();
  Delivery routing{whole.placement, whole.choices, whole.routing};
  return {std::make_shared<Delivery>(std::move(routing)), {}, owner};
}

ExpertLayer::ExpertLayer(std::shared_ptr<CommunicatorImpl> impl, int num_experts,
                         const ExpertOptions& options)
    : counts_(checked_counts(num_experts, options)) {
  const int ranks = impl->size();
  site_ = {
      std::move(impl),
      std::make_shared<Placement>(
          options.placement ? *options.placement : place_afresh(counts_, ranks), counts_, ranks)};
}

ExpertLayer::Site ExpertLayer::site() const {
  const std::lock_guard lock(mutex_);
  return site_;
}

BatchState ExpertLayer::start(const Site& site, const Array& tokens, Delivery delivery, Wire wire,
                              Mode mode, std::string_view purpose) {
  BatchState batch{{}, {}, weak_from_this()};
  Call call{.collective = Collective::dispatch, .purpose = purpose};
  call.custom = site.impl->prepare_or_reject(Collective::dispatch, mode, [&] {
    batch.delivery = std::make_shared<Delivery>(std::move(delivery));
    const Shape2 shape = rows_shape(tokens, "x", "(tokens, hidden)");
    if (shape.rows != batch.delivery->choices->tokens) {
      throw std::invalid_argument(concat("x has ", shape.rows, " tokens, but expert_ids has ",
                                         batch.delivery->choices->tokens));
    }
    if (batch.delivery->quantized && wire == Wire::none) {
      throw std::invalid_argument("rows can be kept quantized only with a wire format");
    }
    const DType codes = wire == Wire::int8 ? DType::int8 : DType::uint8;
    batch.delivery->dtype = batch.delivery->quantized ? codes : tokens.dtype();
    batch.delivery->hidden = shape.columns;
    return std::make_shared<Dispatching>(
        tokens, RowFormat(site.impl->isa(), tokens.dtype(), shape.columns, wire), batch.delivery);
  });
  batch.work = site.impl->run(std::move(call), mode);
  if (mode == Mode::blocking) batch.finished();
  return batch;
}

BatchState ExpertLayer::dispatch(const Array& tokens, const Array& expert_ids,
                                 const DispatchOptions& options, Mode mode,
                                 std::string_view purpose) {
  const Site now = site();
  Delivery delivery{now.placement};
  delivery.quantized = options.keep_quantized;
  delivery.choices = now.impl->prepare_or_reject(Collective::dispatch, mode, [&] {
    auto choices =
        std::make_shared<Choices>(*now.placement, expert_ids, options.mask, options.drop_missing);
    // With no call pending, the ids may be read now, and a bad one can be reported at once.
    if (mode == Mode::blocking || !now.impl->queues().front()->idle()) return choices;
    try {
      choices->read(*now.placement, now.impl->rank());
    } catch (const std::bad_alloc&) {
      // The call tries again, and then tells the other ranks.
    }
    return choices;
  });
  return start(now, tokens, std::move(delivery), options.wire, mode, purpose);
}

const Delivery& ExpertLayer::own_delivery(const BatchState& batch, const Site& site) const {
  if (batch.owner.lock().get() != this) {
    throw std::invalid_argument("the batch comes from another Experts object");
  }
  if (batch.delivery->placement != site.placement) {
    throw std::invalid_argument(
        "the batch is stale: the ranks or the placement have changed since its dispatch");
  }
  try {
    return batch.finished();
  } catch (const Error& error) {
    throw std::invalid_argument(concat("the batch's dispatch failed: ", error.what()));
  }
}

BatchState ExpertLayer::dispatch_again(const Array& tokens, const BatchState& batch, Wire wire) {
  const Site now = site();
  Delivery delivery = now.impl->prepare_or_reject(Collective::dispatch, Mode::blocking, [&] {
    const Delivery& first = own_delivery(batch, now);
    return Delivery{first.placement, first.choices, first.routing};
  });
  return start(now, tokens, std::move(delivery), wire, Mode::blocking);
}

Work ExpertLayer::combine(Combining::Arguments arguments, const BatchState& batch, Wire wire,
                          Mode mode) {
  const Site now = site();
  Call call{Collective::combine};
  call.custom = now.impl->prepare_or_reject(Collective::combine, mode, [&] {
    const Delivery& delivery = own_delivery(batch, now);
    const Choices& choices = *delivery.choices;
    const Array& outputs = arguments.outputs;
    const DType dtype = outputs.dtype();
    const std::size_t hidden = rows_shape(outputs, "outputs", "(rows, hidden)").columns;
    require_shape(outputs, "outputs", {delivery.routing->rows(), hidden}, "(rows, hidden)");
    require_shape(arguments.weights, "weights", {choices.tokens, choices.top_k}, "(tokens, k)");
    require_floats(arguments.weights, "weights");
    if (!arguments.out_of_memory) validate_result(arguments.result, outputs, choices.tokens);
    const Isa isa = now.impl->isa();
    return std::make_shared<Combining>(std::move(arguments), RowFormat(isa, dtype, hidden, wire),
                                       find_weighted_sum(isa, dtype), delivery);
  });
  return now.impl->run(std::move(call), mode);
}

void ExpertLayer::move_to(std::shared_ptr<CommunicatorImpl> impl) {
  const std::lock_guard lock(mutex_);
  if (impl == site_.impl) return;
  const std::vector<int>& before = site_.impl->group().members;
  const std::vector<int>& after = impl->group().members;
  Holders holders(counts_.total());
  for (int rank = 0; rank < std::ssize(after); ++rank) {
    const auto found = std::ranges::find(before, after[rank]);
    if (found == before.end()) continue;
    for (const int expert : site_.placement->experts_on(static_cast<int>(found - before.begin()))) {
      holders[expert].push_back(rank);
    }
  }
  site_.placement = std::make_shared<Placement>(std::move(holders), counts_, impl->size());
  site_.impl = std::move(impl);
}

// Each rank says what it holds, since a newcomer does not know the placement.
std::vector<int> ExpertLayer::rebalance() {
  const Site now = site();
  CommunicatorImpl& impl = *now.impl;
  const std::vector<ExpertsView> views = compare_views(impl, counts_, *now.placement);
  const std::span<const int> mine = now.placement->experts_on(impl.rank());
  std::vector<int> held;
  Call gathering{Collective::rebalance, mine};
  prepare_together(impl, [&] {
    std::vector<std::int64_t> splits(views.size());
    std::ranges::transform(views, splits.begin(), &ExpertsView::held);
    held.resize(std::reduce(splits.begin(), splits.end()));
    gathering.output = Pieces(held, 0, std::move(splits));
  });
  impl.run(std::move(gathering), Mode::blocking);

  std::shared_ptr<Placement> after;
  std::vector<int> to_load;
  prepare_together(impl, [&] {
    Holders holders(counts_.total());
    auto expert = held.begin();
    for (int rank = 0; rank < impl.size(); ++rank) {
      for (const int each : std::span(expert, views[rank].held)) holders.at(each).push_back(rank);
      expert += views[rank].held;
    }
    const Placement before(std::move(holders), counts_, impl.size());
    after = std::make_shared<Placement>(internal::rebalance(before, counts_, impl.size()), counts_,
                                        impl.size());
    std::ranges::set_difference(after->experts_on(impl.rank()), mine, std::back_inserter(to_load));
  });
  const std::lock_guard lock(mutex_);
  site_ = {now.impl, after};
  return to_load;
}

std::vector<int> ExpertLayer::elastic_numbering(std::span<const std::int32_t> elastic_info) const {
  const Site now = site();
  const Group& group = now.impl->group();
  ElasticTable table = ElasticTable::decode(elastic_info, group.width);
  const bool whole = elastic_info[0] == 0;
  if (whole) table.shared_ranks = counts_.shared_ranks;
  const int routing = static_cast<int>(table.origins.size()) - table.shared_ranks;
  if (whole) table.experts = counts_.routed;
  std::vector<int> ids;
  for (int rank = table.shared_ranks; rank < std::ssize(table.origins); ++rank) {
    const auto found = std::ranges::find(group.origins, table.origins[rank]);
    const auto held =
        found == group.origins.end()
            ? std::span<const int>()
            : now.placement->experts_on(static_cast<int>(found - group.origins.begin()));
    if (std::ssize(held) * routing != table.experts ||
        (!held.empty() && held.back() >= counts_.routed)) {
      throw std::invalid_argument(concat("elastic_info has ", table.experts, " routed experts on ",
                                         routing, " ranks, but original rank ", table.origins[rank],
                                         " holds [", join(held), "]"));
    }
    ids.insert(ids.end(), held.begin(), held.end());
  }
  return ids;
}

}  // namespace closeranks::internal
