#include "parallel/experts/routing.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/hash.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "parallel/experts/tables.hpp"

namespace closeranks::internal {
namespace {

void apply_mask(const Array& mask, Shape2 shape, std::vector<std::int64_t>& ids) {
  const std::vector<std::uint8_t> active = read_flags(mask, "mask");
  const bool by_token = mask.axes().size() == 1 && active.size() == shape.rows;
  if (!by_token) require_shape(mask, "mask", shape, "(tokens,) or (tokens, k)");
  for (std::size_t index = 0; index < ids.size(); ++index) {
    if (active[by_token ? index / shape.columns : index] == 0) ids[index] = Choices::kSkipped;
  }
}

}  // namespace

Choices::Choices(const Placement& placement, int rank, const Array& expert_ids, const Array& mask,
                 bool drop_missing) {
  const Shape2 shape = matrix_shape(expert_ids, "expert_ids", "(tokens, k)");
  std::vector<std::int64_t> ids = read_integers(expert_ids, "expert_ids");
  if (mask.present()) apply_mask(mask, shape, ids);
  tokens = shape.rows;
  top_k = shape.columns;
  columns = top_k + placement.shared();
  copies.assign(tokens * columns, kSkipped);

  // A routed expert's replicas take turns. A shared expert's serve a fixed share of the ranks.
  std::vector<std::size_t> turns(placement.holders().size(), rank);
  const auto choose = [&](std::size_t index, int expert) {
    const std::vector<int>& replicas = placement.copies_of(expert);
    if (!replicas.empty()) {
      copies[index] = replicas[turns[expert] % replicas.size()];
      turns[expert] += expert < placement.routed() ? 1 : 0;
    } else if (drop_missing) {
      dropped.push_back(index);
    } else {
      copies[index] = missing_mark(expert);
    }
  };
  for (std::size_t token = 0; token < tokens; ++token) {
    bool active = false;
    for (std::size_t column = 0; column < top_k; ++column) {
      const std::int64_t id = ids[token * top_k + column];
      if (id == kSkipped) continue;
      if (id < 0 || id >= placement.routed()) {
        throw std::invalid_argument(concat("expert_ids[", token, ", ", column, "] is ", id,
                                           ", but must be from 0 to ", placement.routed() - 1,
                                           ", or -1 to skip"));
      }
      active = true;
      choose(token * columns + column, static_cast<int>(id));
    }
    for (int shared = 0; active && shared < placement.shared(); ++shared) {
      choose(token * columns + top_k + shared, placement.routed() + shared);
    }
  }
}

std::vector<std::int64_t> Choices::tokens_with_drops() const {
  std::vector<std::int64_t> affected;
  for (const std::size_t index : dropped) {
    const auto token = static_cast<std::int64_t>(index / columns);
    if (affected.empty() || affected.back() != token) affected.push_back(token);
  }
  return affected;
}

Routing::Routing(std::shared_ptr<const Placement> placement, int rank, int ranks,
                 std::size_t tokens, std::size_t columns, std::vector<std::int32_t> table)
    : placement_(std::move(placement)),
      rank_(rank),
      tokens_(tokens),
      columns_(columns),
      part_(kHeader + tokens * columns),
      table_(std::move(table)),
      load_(placement_->holders().size()),
      counts_(placement_->experts_on(rank).size()),
      arrivals_(ranks) {
  tally(ranks);
  if (missing_.empty()) number_rows(ranks);
}

void Routing::tally(int ranks) {
  std::set<int> missing;
  for (int source = 0; source < ranks; ++source) {
    const auto part = std::span(table_).subspan(source * part_, part_);
    for (const std::int32_t word : part.first(kHeader)) name_ = mix(name_, word);
    for (const std::int32_t copy : part.subspan(kHeader)) {
      if (copy >= placement_->copies() || copy <= Choices::missing_mark(std::ssize(load_))) {
        throw Error(concat("rank ", source, " sent a malformed routing"));
      }
      if (copy < Choices::kSkipped) missing.insert(Choices::missing_mark(copy));
      if (copy < 0) continue;
      ++load_[placement_->expert_of(copy)];
      if (placement_->rank_of(copy) == rank_) ++counts_[copy - placement_->first_copy_on(rank_)];
    }
  }
  missing_.assign(missing.begin(), missing.end());
}

void Routing::number_rows(int ranks) {
  std::vector<std::size_t> next_row(counts_.size());
  std::exclusive_scan(counts_.begin(), counts_.end(), next_row.begin(), std::size_t{0});
  column_of_row_.resize(std::reduce(counts_.begin(), counts_.end()));
  for (int source = 0; source < ranks; ++source) {
    for (std::size_t index = 0; index < tokens_ * columns_; ++index) {
      const std::int32_t copy = table_[source * part_ + kHeader + index];
      if (copy < 0 || placement_->rank_of(copy) != rank_) continue;
      const std::size_t row = next_row[copy - placement_->first_copy_on(rank_)]++;
      column_of_row_[row] = static_cast<std::int64_t>(index % columns_);
      arrivals_[source].push_back({index / columns_, row});
    }
  }
}

std::span<const Routing::Arrival> Routing::arrivals(int source, std::size_t first,
                                                    std::size_t last) const {
  const std::vector<Arrival>& all = arrivals_[source];
  return {std::ranges::lower_bound(all, first, {}, &Arrival::token),
          std::ranges::lower_bound(all, last, {}, &Arrival::token)};
}

}  // namespace closeranks::internal
