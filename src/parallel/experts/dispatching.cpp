#include "parallel/experts/dispatching.hpp"

#include <algorithm>
#include <atomic>

#include "base/hash.hpp"
#include "base/row_memory.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "collectives/multihost/algorithms.hpp"
#include "collectives/tuning.hpp"
#include "parallel/experts/failures.hpp"

namespace closeranks::internal {
namespace {

/// At worst a token of every rank comes here, and one of this rank's goes to every host.
std::size_t staged_rows_per_token(const CollectiveContext& context) {
  return context.size() + context.topology().hosts();
}

void separate_scales(const std::byte* encoded, std::size_t hidden, std::byte* codes,
                     float* scales) {
  for (std::size_t done = 0; done < hidden; done += WireCodec::kBlock) {
    const std::byte* block = encoded + WireCodec::bytes(done);
    std::memcpy(scales++, block, sizeof(float));
    std::memcpy(codes + done, block + sizeof(float), std::min(WireCodec::kBlock, hidden - done));
  }
}

}  // namespace

void Delivery::check() const {
  if (failure) std::rethrow_exception(failure);
  const std::vector<int>& missing = routing->missing();
  if (missing.empty()) return;
  throw Error(concat("dispatch: tokens chose ", missing.size() == 1 ? "expert " : "experts ",
                     join(missing),
                     ", of which no replica is left; rebalance, or ask to drop "
                     "missing experts. The communicator still works"));
}

std::uint64_t Dispatching::digest() const {
  return mix(mix(format_.digest(), delivery_->choices->top_k),
             delivery_->routing ? delivery_->routing->name() : delivery_->placement->digest());
}

std::map<std::string, std::string> Dispatching::fields() const {
  auto fields = format_.fields();
  fields["top-k"] = concat(delivery_->choices->top_k);
  fields["placement"] = concat("#", std::hex, delivery_->placement->digest());
  fields["batch"] = delivery_->routing ? concat("#", std::hex, delivery_->routing->name()) : "none";
  return fields;
}

template <class Allocate>
void Dispatching::allocate(Allocate&& allocate) {
  if (!large_) return allocate();
  if (!delivery_->failure) delivery_->failure = failure_of(allocate);
}

Task Dispatching::find_routing(CollectiveContext& context, std::size_t most_tokens) {
  static std::atomic<std::uint64_t> dispatches{0};
  Choices& mine = *delivery_->choices;
  std::exception_ptr& failure = delivery_->failure;
  const std::size_t part = Routing::kHeader + most_tokens * mine.columns;
  const std::size_t part_bytes = part * sizeof(std::int32_t);
  large_ = part_bytes >= tuning::kLargeRoutingTable / context.size();
  failure = failure_of([&] { mine.read(*delivery_->placement, rank_); });
  std::vector<std::int32_t> table;
  allocate([&] { table.assign(part * context.size(), Choices::kSkipped); });
  if (large_) co_await exchange_failures(context, failure);
  if (large_ && failure) co_return;

  // A rank that has failed says so with a serial number of zero.
  const std::uint64_t serial = failure ? 0 : ++dispatches;
  std::memcpy(&table[rank_ * part], &serial, sizeof serial);
  if (!failure) std::ranges::copy(mine.copies, table.data() + rank_ * part + Routing::kHeader);
  std::vector<Region> parts(context.size());
  for (int rank = 0; rank < context.size(); ++rank) {
    parts[rank] = Region(reinterpret_cast<std::byte*>(&table[rank * part]), part_bytes);
  }
  co_await all_gatherv(context, parts, context.topology().hosts(), nullptr);
  context.net().need_all_moved();
  co_await context.net().arrival();
  for (std::size_t start = 0; start < table.size(); start += part) {
    if (table[start] != 0 || table[start + 1] != 0) continue;
    co_await exchange_failures(context, failure);
    co_return;
  }
  allocate([&] {
    delivery_->routing = std::make_shared<Routing>(delivery_->placement, rank_, context.size(),
                                                   most_tokens, mine.columns, std::move(table));
  });
  routed_ = true;
}

void Dispatching::allocate_for_rows(CollectiveContext& context) {
  const std::size_t rows = delivery_->routing->rows();
  const bool quantized = delivery_->quantized;
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(rows, quantized ? format_.hidden() : format_.plain_bytes(), &bytes)) {
    throw std::bad_alloc();
  }
  const std::shared_ptr<std::byte> memory = allocate_rows(bytes);
  const std::size_t rows_per_token = staged_rows_per_token(context);
  window_ = std::min(format_.window(rows_per_token), delivery_->routing->tokens());
  scratch_ = context.scratch(window_ * rows_per_token * format_.bytes());
  rows_.resize(window_ * context.size());
  outgoing_.resize(context.size());
  incoming_.resize(context.size());
  if (quantized) delivery_->scales.resize(rows * delivery_->blocks_per_row());
  delivery_->rows = memory;
}

Task Dispatching::run(CollectiveContext& context, std::uint64_t most_tokens) {
  const Topology& topology = context.topology();
  rank_ = context.rank();
  routed_ = delivery_->routing != nullptr;
  if (!routed_) co_await find_routing(context, most_tokens);
  if (!routed_) co_return;

  const auto moves_rows = [&] {
    return delivery_->routing->missing().empty() && format_.hidden() != 0 && most_tokens != 0;
  };
  // Nothing may fail after the last step, so a dispatch that moves no rows takes one more too.
  large_ = large_ || !moves_rows() ||
           delivery_->routing->most_rows() + staged_rows_per_token(context) >=
               tuning::kLargeDispatchedRows / format_.plain_bytes();
  allocate([&] { allocate_for_rows(context); });
  if (large_) co_await exchange_failures(context, delivery_->failure);
  if (delivery_->failure) {
    delivery_->rows.reset();
    delivery_->scales = std::vector<float>();
    co_return;
  }
  if (!moves_rows()) co_return;

  const Routing& routing = *delivery_->routing;
  for (first_ = 0; first_ < routing.tokens(); first_ = last_) {
    last_ = std::min(first_ + window_, routing.tokens());
    room_ = scratch_;
    prepare_own();
    if (context.spans_hosts()) {
      plan_between_hosts(topology);
      start_rows_between_hosts(context, format_.bytes(), outgoing_, incoming_, room_);
    }
    deliver(rank_);
    context.net().need_all_moved();
    co_await context.net().arrival();
    plan_on_host(topology);
    co_await pass_rows_on_host(context, format_.bytes(), outgoing_, incoming_, /*lend=*/false);
    for (int source = 0; source < context.size(); ++source) {
      if (source != rank_) deliver(source);
    }
  }
}

void Dispatching::prepare_own() {
  const Region matrix(tokens_);
  for (std::size_t token = first_; token < last_; ++token) {
    if (delivery_->routing->reaches(rank_, token, [](int /*rank*/) { return true; })) {
      row_of(rank_, token) = format_.prepare(matrix, token, room_);
    }
  }
}

template <class Test>
void Dispatching::list_rows(int source, Test&& test, std::vector<const std::byte*>& rows) {
  for (std::size_t token = first_; token < last_; ++token) {
    if (delivery_->routing->reaches(source, token, test)) rows.push_back(row_of(source, token));
  }
}

template <class Test>
void Dispatching::make_room(int source, Test&& test) {
  for (std::size_t token = first_; token < last_; ++token) {
    if (delivery_->routing->reaches(source, token, test)) {
      row_of(source, token) = std::exchange(room_, room_ + format_.bytes());
    }
  }
}

void Dispatching::plan_between_hosts(const Topology& topology) {
  for (int host = 0; host < topology.hosts(); ++host) {
    if (host == topology.own_host()) continue;
    std::vector<const std::byte*>& rows = outgoing_[topology.proxy(host, rank_)];
    rows.clear();
    list_rows(
        rank_, [&](int rank) { return topology.host_of(rank) == host; }, rows);
  }
  for (const int source : topology.proxied()[topology.local_rank()]) {
    if (source == rank_) continue;
    std::byte* const start = room_;
    make_room(source, [&](int rank) { return topology.is_local(rank); });
    incoming_[source] = Region(start, room_ - start);
  }
}

void Dispatching::plan_on_host(const Topology& topology) {
  for (const int local_peer : topology.host_ranks()) {
    if (local_peer == rank_) continue;
    outgoing_[local_peer].clear();
    for (const int source : topology.proxied()[topology.local_rank()]) {
      list_rows(
          source, [&](int rank) { return rank == local_peer; }, outgoing_[local_peer]);
    }
    std::byte* const start = room_;
    for (const int source : topology.proxied()[topology.local_rank_of(local_peer)]) {
      make_room(source, [&](int rank) { return rank == rank_; });
    }
    incoming_[local_peer] = Region(start, room_ - start);
  }
}

void Dispatching::deliver(int source) {
  std::byte* const rows = delivery_->rows.get();
  const std::size_t hidden = format_.hidden();
  for (const auto [token, row] : delivery_->routing->arrivals(source, first_, last_)) {
    if (delivery_->quantized) {
      separate_scales(row_of(source, token), hidden, rows + row * hidden,
                      &delivery_->scales[row * delivery_->blocks_per_row()]);
    } else {
      format_.decode(row_of(source, token), rows + row * format_.plain_bytes());
    }
  }
}

}  // namespace closeranks::internal
