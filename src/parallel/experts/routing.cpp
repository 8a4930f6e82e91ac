#include "parallel/experts/routing.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "base/hash.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "parallel/experts/tables.hpp"

namespace closeranks::internal {

Choices::Choices(const Placement& placement, Array expert_ids, Array mask, bool drop_missing)
    : expert_ids_(std::move(expert_ids)), mask_(std::move(mask)), drop_missing_(drop_missing) {
  const Shape2 shape = matrix_shape(expert_ids_, "expert_ids", "(tokens, k)");
  require_integers(expert_ids_, "expert_ids");
  tokens = shape.rows;
  top_k = shape.columns;
  columns = top_k + placement.shared();
  if (!mask_.present()) return;
  require_flags(mask_, "mask");
  if (!masks_tokens()) require_shape(mask_, "mask", shape, "(tokens,) or (tokens, k)");
}

std::vector<std::int64_t> Choices::active_ids() const {
  std::vector<std::int64_t> ids = read_integers(expert_ids_);
  if (!mask_.present()) return ids;
  const std::vector<std::uint8_t> active = read_flags(mask_);
  const bool by_token = masks_tokens();
  for (std::size_t index = 0; index < ids.size(); ++index) {
    if (active[by_token ? index / top_k : index] == 0) ids[index] = kSkipped;
  }
  return ids;
}

void Choices::read(const Placement& placement, int rank) {
  if (read_) return;
  const std::vector<std::int64_t> ids = active_ids();
  copies.assign(tokens * columns, kSkipped);
  dropped.clear();

  // A routed expert's replicas take turns. A shared expert's serve a fixed share of the ranks.
  Counters turns(placement.routed(), ids.size());
  const auto choose = [&](std::size_t index, int expert) {
    const std::vector<int>& replicas = placement.copies_of(expert);
    if (!replicas.empty()) {
      const bool takes_turns = replicas.size() > 1 && expert < placement.routed();
      copies[index] = replicas[(rank + (takes_turns ? turns[expert]++ : 0)) % replicas.size()];
    } else if (drop_missing_) {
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
  read_ = true;
}

std::vector<std::int64_t> Choices::tokens_with_drops() const {
  std::vector<std::int64_t> affected;
  for (const std::size_t index : dropped) {
    const auto token = static_cast<std::int64_t>(index / columns);
    if (affected.empty() || affected.back() != token) affected.push_back(token);
  }
  return affected;
}

std::vector<float> Choices::spread_weights(const Array& weights, bool renormalise) const {
  const std::vector<float> given = read_floats(weights);
  std::vector<float> all(copies.size(), 1.0F);
  for (std::size_t token = 0; token < tokens; ++token) {
    const std::size_t start = token * columns;
    float kept = 0;
    float wanted = 0;
    for (std::size_t column = 0; column < top_k; ++column) {
      const float weight = all[start + column] = given[token * top_k + column];
      const bool sent = copies[start + column] >= 0;
      if (sent) kept += weight;
      if (sent || std::ranges::binary_search(dropped, start + column)) wanted += weight;
    }
    if (!renormalise || dropped.empty() || kept == wanted || kept == 0) continue;
    for (std::size_t column = 0; column < top_k; ++column) all[start + column] *= wanted / kept;
  }
  return all;
}

Routing::Routing(std::shared_ptr<const Placement> placement, int rank, int ranks,
                 std::size_t tokens, std::size_t columns, std::vector<std::int32_t> table)
    : placement_(std::move(placement)),
      rank_(rank),
      tokens_(tokens),
      columns_(columns),
      part_(kHeader + tokens * columns),
      table_(std::move(table)),
      arrivals_(ranks) {
  Counters by_local_expert(local_experts().size(), table_.size());
  tally(ranks, by_local_expert);
  if (missing_.empty()) number_rows(ranks, by_local_expert);
}

void Routing::tally(int ranks, Counters& by_local_expert) {
  const auto experts = static_cast<std::int32_t>(placement_->holders().size());
  std::set<int> missing;
  std::vector<std::size_t> by_rank(ranks);
  for (int source = 0; source < ranks; ++source) {
    for (std::size_t word = 0; word < kHeader; ++word) {
      name_ = mix(name_, table_[source * part_ + word]);
    }
    for (const std::int32_t copy : choices_of(source)) {
      if (copy >= placement_->copies() || copy <= Choices::missing_mark(experts)) {
        throw Error(concat("rank ", source, " sent a malformed routing"));
      }
      if (copy < Choices::kSkipped) missing.insert(Choices::missing_mark(copy));
      if (copy < 0) continue;
      const int holder = placement_->rank_of(copy);
      ++by_rank[holder];
      if (holder == rank_) ++by_local_expert[copy - placement_->first_copy_on(rank_)];
    }
  }
  missing_.assign(missing.begin(), missing.end());
  most_rows_ = std::ranges::max(by_rank);
}

void Routing::number_rows(int ranks, Counters& by_local_expert) {
  // Each expert's count becomes the number of its next row.
  std::size_t rows = 0;
  by_local_expert.for_each([&](int local, std::size_t& count) {
    chosen_.emplace_back(local, count);
    count = std::exchange(rows, rows + count);
  });
  column_of_row_.resize(rows);
  for (int source = 0; source < ranks; ++source) {
    const std::span<const std::int32_t> copies = choices_of(source);
    for (std::size_t index = 0; index < copies.size(); ++index) {
      const std::int32_t copy = copies[index];
      if (copy < 0 || placement_->rank_of(copy) != rank_) continue;
      const std::size_t row = by_local_expert[copy - placement_->first_copy_on(rank_)]++;
      column_of_row_[row] = static_cast<std::int64_t>(index % columns_);
      arrivals_[source].push_back({index / columns_, row});
    }
  }
}

const std::vector<std::int64_t>& Routing::load() const {
  const std::lock_guard lock(mutex_);
  if (!load_.empty()) return load_;
  load_.resize(placement_->holders().size());
  for (int source = 0; source < std::ssize(arrivals_); ++source) {
    for (const std::int32_t copy : choices_of(source)) {
      if (copy >= 0) ++load_[placement_->expert_of(copy)];
    }
  }
  return load_;
}

const std::vector<std::int64_t>& Routing::counts() const {
  const std::lock_guard lock(mutex_);
  if (!counts_.empty()) return counts_;
  counts_.resize(local_experts().size());
  for (const auto& [local, count] : chosen_) counts_[local] = static_cast<std::int64_t>(count);
  return counts_;
}

std::span<const Routing::Arrival> Routing::arrivals(int source, std::size_t first,
                                                    std::size_t last) const {
  const std::vector<Arrival>& all = arrivals_[source];
  return {std::ranges::lower_bound(all, first, {}, &Arrival::token),
          std::ranges::lower_bound(all, last, {}, &Arrival::token)};
}

}  // namespace closeranks::internal
