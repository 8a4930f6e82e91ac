#include "parallel/experts/dispatching.hpp"

#include <algorithm>
#include <atomic>

#include "base/hash.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "collectives/hosts/hosts.hpp"
#include "parallel/experts/row_memory.hpp"

namespace closeranks::internal {
namespace {

void separate_scales(const std::byte* packed, std::size_t hidden, std::byte* codes, float* scales) {
  for (std::size_t done = 0; done < hidden; done += WireCodec::kBlock) {
    const std::byte* block = packed + WireCodec::bytes(done);
    std::memcpy(scales++, block, sizeof(float));
    std::memcpy(codes + done, block + sizeof(float), std::min(WireCodec::kBlock, hidden - done));
  }
}

}  // namespace

const Routing& Delivery::checked_routing() const {
  const std::vector<int>& missing = routing->missing();
  if (missing.empty()) return *routing;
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

Task Dispatching::swap_choices(Exchange& exchange, std::size_t most_tokens) {
  static std::atomic<std::uint64_t> dispatches{0};
  const Choices& mine = *delivery_->choices;
  const std::size_t part = Routing::kHeader + most_tokens * mine.columns;
  std::vector<std::int32_t> table(part * exchange.size(), Choices::kSkipped);
  const std::uint64_t serial = ++dispatches;
  std::memcpy(&table[rank_ * part], &serial, sizeof serial);
  std::ranges::copy(mine.copies, table.data() + rank_ * part + Routing::kHeader);

  const std::size_t part_bytes = part * sizeof(std::int32_t);
  std::vector<Region> parts(exchange.size());
  for (int rank = 0; rank < exchange.size(); ++rank) {
    parts[rank] = Region(reinterpret_cast<std::byte*>(&table[rank * part]), part_bytes);
  }
  co_await spread_pieces(exchange, parts, exchange.topology().hosts(), nullptr);
  exchange.courier().need_all_moved();
  co_await exchange.courier().arrival();
  delivery_->routing = std::make_shared<Routing>(delivery_->placement, rank_, exchange.size(),
                                                 most_tokens, mine.columns, std::move(table));
}

Task Dispatching::run(Exchange& exchange, std::uint64_t most_tokens) {
  const Topology& topology = exchange.topology();
  rank_ = exchange.rank();
  if (!delivery_->routing) co_await swap_choices(exchange, most_tokens);
  const Routing& routing = *delivery_->routing;
  const bool quantized = delivery_->quantized;
  delivery_->rows =
      allocate_rows(routing.rows() * (quantized ? format_.hidden() : format_.plain_bytes()));
  if (quantized) delivery_->scales.resize(routing.rows() * delivery_->blocks_per_row());
  if (!routing.missing().empty() || format_.hidden() == 0) co_return;

  // At worst a token of every rank comes here, and one of this rank's goes to every host.
  const std::size_t rows_per_token = exchange.size() + topology.hosts();
  window_ = std::min(format_.window(rows_per_token), routing.tokens());
  std::byte* const staging = exchange.staging(window_ * rows_per_token * format_.bytes());
  rows_.resize(window_ * exchange.size());
  outgoing_.resize(exchange.size());
  incoming_.resize(exchange.size());
  for (first_ = 0; first_ < routing.tokens(); first_ = last_) {
    last_ = std::min(first_ + window_, routing.tokens());
    room_ = staging;
    prepare_own();
    if (exchange.spans_hosts()) {
      plan_between_hosts(topology);
      start_rows_between_hosts(exchange, format_.bytes(), outgoing_, incoming_, room_);
    }
    deliver(rank_);
    exchange.courier().need_all_moved();
    co_await exchange.courier().arrival();
    plan_on_host(topology);
    co_await pass_rows_on_host(exchange, format_.bytes(), outgoing_, incoming_, /*lend=*/false);
    for (int source = 0; source < exchange.size(); ++source) {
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
    std::vector<const std::byte*>& rows = outgoing_[topology.carrier(host, rank_)];
    rows.clear();
    list_rows(
        rank_, [&](int rank) { return topology.host_of(rank) == host; }, rows);
  }
  for (const int source : topology.carried()[topology.own_place()]) {
    if (source == rank_) continue;
    std::byte* const start = room_;
    make_room(source, [&](int rank) { return topology.is_neighbour(rank); });
    incoming_[source] = Region(start, room_ - start);
  }
}

void Dispatching::plan_on_host(const Topology& topology) {
  for (const int neighbour : topology.neighbours()) {
    if (neighbour == rank_) continue;
    outgoing_[neighbour].clear();
    for (const int source : topology.carried()[topology.own_place()]) {
      list_rows(
          source, [&](int rank) { return rank == neighbour; }, outgoing_[neighbour]);
    }
    std::byte* const start = room_;
    for (const int source : topology.carried()[topology.place_of(neighbour)]) {
      make_room(source, [&](int rank) { return rank == rank_; });
    }
    incoming_[neighbour] = Region(start, room_ - start);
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
      format_.unpack(row_of(source, token), rows + row * format_.plain_bytes());
    }
  }
}

}  // namespace closeranks::internal
