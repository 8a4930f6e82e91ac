#include "parallel/experts/combining.hpp"

#include <algorithm>

#include "base/hash.hpp"
#include "base/text.hpp"
#include "collectives/shm/lanes.hpp"
#include "parallel/experts/failures.hpp"

namespace closeranks::internal {

Combining::Combining(Arguments arguments, RowFormat format, WeightedSum sum,
                     const Delivery& delivery)
    : given_(std::move(arguments)),
      format_(std::move(format)),
      sum_(sum),
      routing_(delivery.routing),
      choices_(delivery.choices) {}

std::uint64_t Combining::digest() const {
  return mix(mix(format_.digest(), routing_->name()), given_.backward);
}

std::map<std::string, std::string> Combining::fields() const {
  auto fields = format_.fields();
  fields["batch"] =
      concat("#", std::hex, routing_->name(), given_.backward ? " in a backward pass" : "");
  return fields;
}

std::uint64_t Combining::aux() const { return given_.out_of_memory ? routing_->rank() + 1 : 0; }

Task Combining::run(CollectiveContext& context, std::uint64_t largest_aux) {
  if (largest_aux != 0) {
    const int rank = static_cast<int>(std::min<std::uint64_t>(largest_aux, context.size())) - 1;
    throw Mismatch(out_of_memory_text(Collective::combine, {rank}), {context.member(rank)});
  }
  if (format_.hidden() == 0 || routing_->tokens() == 0) co_return;
  weights_ = choices_->spread_weights(given_.weights, !given_.backward);
  const std::size_t ranks = context.size();
  const std::size_t tokens = routing_->tokens();
  const std::size_t window = std::min(format_.window(routing_->columns()), tokens);
  // At worst all choices are of this rank, and each is prepared and then copied for a link. Only
  // the pages that are used take memory.
  std::byte* const staging =
      context.scratch(window * routing_->columns() * (2 * ranks + 1) * format_.bytes());
  outgoing_.resize(ranks);
  incoming_.resize(ranks);
  // Nothing may fail after the last step, and add_up() comes after it.
  terms_.reserve(routing_->columns());
  term_weights_.reserve(routing_->columns());
  if (format_.encoded()) decoded_.resize(routing_->columns() * format_.plain_bytes());
  if (!given_.result.contiguous()) contiguous_.resize(format_.plain_bytes());
  for (std::size_t first = 0, last = 0; first < tokens; first = last) {
    last = std::min(first + window, tokens);
    if (!context.spans_hosts()) {
      last = end_of_step(first, last, Lanes(context.slots()).width() / format_.bytes());
    }
    std::byte* room = staging;
    plan(context.rank(), first, last, room);
    start_rows_between_hosts(context, format_.bytes(), outgoing_, incoming_, room);
    co_await pass_rows_on_host(context, format_.bytes(), outgoing_, incoming_, /*lend=*/true);
    context.net().need_all_moved();
    co_await context.net().arrival();
    add_up(context.rank(), first, std::min(last, choices_->tokens));
  }
}

// Rows that take one step are added where they arrive, which saves a copy.
std::size_t Combining::end_of_step(std::size_t first, std::size_t last, std::size_t rows_per_lane) {
  std::size_t end = last;
  for (int source = 0; source < std::ssize(outgoing_); ++source) {
    row_counts_.assign(outgoing_.size(), 0);
    for (std::size_t token = first; token < end; ++token) {
      for (const std::int32_t copy : routing_->choices(source, token)) {
        const int holder = copy < 0 ? source : routing_->placement().rank_of(copy);
        if (holder != source && ++row_counts_[holder] > rows_per_lane) end = token;
      }
    }
  }
  return end == first ? last : end;
}

void Combining::plan(int rank, std::size_t first, std::size_t last, std::byte*& room) {
  row_counts_.assign(outgoing_.size(), 0);
  for (std::size_t token = first; token < last; ++token) {
    for (const std::int32_t copy : routing_->choices(rank, token)) {
      if (copy >= 0) ++row_counts_[routing_->placement().rank_of(copy)];
    }
  }
  const Region matrix(given_.outputs);
  for (int other = 0; other < std::ssize(outgoing_); ++other) {
    outgoing_[other].clear();
    for (const auto [token, row] : routing_->arrivals(other, first, last)) {
      outgoing_[other].push_back(format_.prepare(matrix, row, room));
    }
    if (other == rank) continue;
    incoming_[other] = Region(room, row_counts_[other] * format_.bytes());
    room += incoming_[other].bytes();
  }
}

void Combining::add_up(int rank, std::size_t first, std::size_t last) {
  const Region result(given_.result);
  const std::size_t row_bytes = format_.plain_bytes();
  row_counts_.assign(outgoing_.size(), 0);
  for (std::size_t token = first; token < last; ++token) {
    terms_.clear();
    term_weights_.clear();
    const std::span<const std::int32_t> choices = routing_->choices(rank, token);
    for (std::size_t column = 0; column < choices.size(); ++column) {
      if (choices[column] < 0) continue;
      const int holder = routing_->placement().rank_of(choices[column]);
      const std::size_t index = row_counts_[holder]++;
      const std::byte* row =
          holder == rank ? outgoing_[rank][index] : incoming_[holder].at(index * format_.bytes());
      if (format_.encoded()) format_.decode(row, &decoded_[column * row_bytes]);
      terms_.push_back(format_.encoded() ? &decoded_[column * row_bytes] : row);
      term_weights_.push_back(weights_[token * choices.size() + column]);
    }
    sum_({terms_.data(), term_weights_.data(), static_cast<int>(terms_.size()), format_.hidden(),
          result.contiguous() ? result.at(token * row_bytes) : contiguous_.data()});
    result.write(token * row_bytes, contiguous_.size(), contiguous_.data());
  }
}

}  // namespace closeranks::internal
