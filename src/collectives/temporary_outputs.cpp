#include "collectives/temporary_outputs.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <utility>

namespace closeranks::internal {
namespace {

/// The addresses within which a call reads or writes an array.
struct Access {
  std::intptr_t start;
  std::intptr_t end;
  const Array* array;
  const Call* call;
  bool writes;
};

void add_accesses(const Call& call, const Pieces& side, std::vector<Access>& accesses) {
  const auto add = [&](const Array& array) {
    if (array.count() == 0) return;
    const auto [start, end] = Region(array).bounds();
    accesses.push_back({start, end, &array, &call, &side == &call.output});
  };
  add(side.whole());
  std::ranges::for_each(side.list(), add);
}

/// Calls visit(cluster) for each chain of overlapping accesses in which one could spoil another. A
/// call's input may overlap one output of that call, since the CollectiveContext sees to that.
template <class Visit>
void for_each_conflict(std::span<Access> accesses, Visit&& visit) {
  std::ranges::sort(accesses, {}, &Access::start);
  for (auto first = accesses.begin(); first != accesses.end();) {
    std::intptr_t end = first->end;
    int writes = 0;
    bool one_call = true;
    auto next = first;
    for (; next != accesses.end() && next->start < end; ++next) {
      end = std::max(end, next->end);
      writes += next->writes ? 1 : 0;
      one_call = one_call && next->call == first->call;
    }
    if (writes > (one_call ? 1 : 0)) visit(std::span(first, next));
    first = next;
  }
}

/// An array as runs of `bytes` adjacent bytes, whose distances are multiples of `period`.
struct Runs {
  explicit Runs(const Array& array) : bytes(static_cast<std::int64_t>(array.item_size())) {
    for (std::size_t index = array.axes().size(); index-- > 0;) {
      const Array::Axis axis = array.axes()[index];
      if (axis.stride == bytes) {
        bytes *= axis.extent;
      } else if (axis.extent != 1) {
        period = std::gcd(period, axis.stride);
      }
    }
  }

  std::int64_t bytes;
  std::int64_t period = 0;
};

/// Columns of one matrix interleave and yet share nothing, which shows in their addresses modulo
/// the length of a row. If that tells nothing, the cluster stays as it is.
void take_modulo_period(std::span<Access> cluster) {
  std::int64_t period = 0;
  for (const Access& access : cluster) period = std::gcd(period, Runs(*access.array).period);
  if (period == 0) return;
  const auto reduced = [period, base = cluster.front().start](Access access) {
    access.start = (access.start - base) % period;
    access.end = access.start + Runs(*access.array).bytes;
    return access;
  };
  if (std::ranges::all_of(cluster, [&](const Access& each) { return reduced(each).end <= period; }))
    std::ranges::transform(cluster, cluster.begin(), reduced);
}

/// The result is sorted.
std::vector<const Array*> aliased_outputs(std::span<Access> accesses) {
  std::vector<const Array*> outputs;
  for_each_conflict(accesses, [&](std::span<Access> cluster) {
    take_modulo_period(cluster);
    for_each_conflict(cluster, [&](std::span<Access> part) {
      for (const Access& access : part) {
        if (access.writes) outputs.push_back(access.array);
      }
    });
  });
  std::ranges::sort(outputs);
  return outputs;
}

}  // namespace

bool outputs_may_alias(const Call& call) {
  if (call.output.list().size() < 2) return false;
  std::vector<Access> accesses;
  accesses.reserve(call.output.list().size());
  add_accesses(call, call.output, accesses);
  return !aliased_outputs(accesses).empty();
}

std::shared_ptr<TemporaryOutputs> TemporaryOutputs::for_aliases(std::vector<ValidatedCall>& calls,
                                                                int rank, int size) {
  std::vector<Access> accesses;
  accesses.reserve(2 * calls.size());
  for (const ValidatedCall& each : calls) {
    const Call& call = each.call;
    if (call.input_form(rank) != Form::none) add_accesses(call, call.input, accesses);
    if (call.output_form(rank) != Form::none) add_accesses(call, call.output, accesses);
  }
  const std::vector<const Array*> aliased = aliased_outputs(accesses);
  if (aliased.empty()) return nullptr;

  auto staging = std::make_shared<TemporaryOutputs>();
  const bool by_rank = calls.front().call.collective == Collective::all_gather;
  const auto safe = [&](const Array& output, int first_rank, int ranks) {
    if (!std::ranges::binary_search(aliased, &output)) return output;
    return by_rank ? staging->redirect(output, first_rank, ranks) : staging->redirect(output);
  };
  for (ValidatedCall& each : calls) {
    Pieces& output = each.call.output;
    std::vector<Array> list = output.list();
    for (int piece = 0; piece < std::ssize(list); ++piece) {
      list[piece] = safe(output.list()[piece], piece, 1);
    }
    const int equal_pieces = output.splits().empty() ? size : 1;
    output = list.empty()
                 ? Pieces(safe(output.whole(), 0, equal_pieces), output.dim(), output.splits())
                 : Pieces::of(std::move(list));
  }
  std::ranges::stable_sort(staging->parts_, {}, &Part::round);
  return staging;
}

std::shared_ptr<TemporaryOutputs> TemporaryOutputs::for_reducing_together(
    std::vector<ValidatedCall>& calls) {
  auto staging = std::make_shared<TemporaryOutputs>();
  staging->kernel_ = calls.front().kernel;
  for (ValidatedCall& each : calls) {
    each.call.output = staging->redirect(each.call.output.whole());
    staging->sources_.push_back(staging->results_.back().data());
  }
  return staging;
}

Array TemporaryOutputs::redirect(const Array& output, int first_round, int rounds) {
  std::vector<Array::Axis> axes(output.axes().begin(), output.axes().end());
  auto bytes = static_cast<std::int64_t>(output.item_size());
  for (std::size_t index = axes.size(); index-- > 0;) {
    axes[index].stride = std::exchange(bytes, bytes * axes[index].extent);
  }
  const auto part = static_cast<std::size_t>(bytes / rounds);
  for (int round = 0; round < rounds; ++round) {
    parts_.push_back({first_round + round, outputs_.size(), round * part, part});
  }
  outputs_.push_back(output);
  void* memory = results_.emplace_back(static_cast<std::size_t>(bytes)).data();
  const Array result =
      Array(memory, output.dtype(), axes, output.item_size()).labelled(output.label());
  return output.flat() ? result.flattened() : result;
}

void TemporaryOutputs::write_outputs() {
  if (kernel_ != nullptr) {
    kernel_({sources_.data(), static_cast<int>(sources_.size()), outputs_.front().count(),
             results_.front().data(), nullptr, nullptr});
  }
  for (const Part& part : parts_) {
    const Bytes& result = results_[kernel_ != nullptr ? 0 : part.output];
    Region(outputs_[part.output]).write(part.offset, part.bytes, result.data() + part.offset);
  }
  // The caller's Work may live much longer.
  results_.clear();
}

}  // namespace closeranks::internal
