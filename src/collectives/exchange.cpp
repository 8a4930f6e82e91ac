#include "collectives/exchange.hpp"

#include <algorithm>
#include <cstring>

#include "closeranks/errors.hpp"
#include "collectives/algorithms.hpp"
#include "collectives/mismatch.hpp"

namespace closeranks::internal {
namespace {

Task meet(Exchange& exchange) { co_await exchange.step(); }

Task choose_algorithm(Exchange& exchange) {
  switch (exchange.call().collective) {
    case Collective::all_reduce:
    case Collective::reduce:
      return reduce_array(exchange);
    case Collective::reduce_scatter:
      return reduce_pieces(exchange);
    case Collective::broadcast:
    case Collective::all_gather:
    case Collective::gather:
    case Collective::split:
      return share_array(exchange);
    case Collective::scatter:
    case Collective::all_to_all:
      return deal_pieces(exchange);
    case Collective::barrier:
    case Collective::init:
      break;
  }
  return meet(exchange);
}

void collect(Form form, const Pieces& pieces, int size, std::vector<Region>& regions) {
  regions.clear();
  for_each_region(form, pieces, size,
                  [&](int /*rank*/, const Region& region) { regions.push_back(region); });
}

}  // namespace

void* Task::promise_type::operator new(std::size_t bytes, Exchange& exchange) {
  const std::size_t words = bytes / sizeof(std::max_align_t) + 1;
  if (exchange.frame_.size() < words) exchange.frame_.resize(words);
  return exchange.frame_.data();
}

Exchange::Exchange(Slots& slots, const std::vector<int>& members)
    : slots_(slots),
      members_(members),
      notes_(members.size()),
      sources_(members.size()),
      factors_(members.size()) {
  inputs_.reserve(members.size());
  outputs_.reserve(members.size());
}

void Exchange::begin(const SignedCall& signed_call) {
  signed_call_ = &signed_call;
  checked_ = false;
  notes_[rank()] = signed_call.signature.note;
  if (signed_call.rejection.empty()) {
    collect(call().input_form(rank()), call().input, size(), inputs_);
    collect(call().output_form(rank()), call().output, size(), outputs_);
    copy_inputs_if_at_risk();
    task_ = choose_algorithm(*this);
  } else {
    task_ = meet(*this);
  }
  task_.resume();
}

bool Exchange::resume() {
  if (!std::exchange(checked_, true) && !all_agree()) {
    abandon();
    task_ = report_mismatch(*this);
  }
  if (!task_.resume()) return false;
  abandon();
  return true;
}

void Exchange::abandon() {
  task_ = {};
  if (!input_copy_.empty()) input_copy_ = std::vector<std::byte>();
}

bool Exchange::all_agree() {
  const Signature& mine = signed_call_->signature;
  std::uint64_t differences = 0;
  std::uint64_t balance = mine.balance;
  for (int other = 0; other < size(); ++other) {
    if (other == rank()) continue;
    const auto [their_common, their_balance, their_note] = slots_.stamp(other);
    differences |= their_common ^ mine.common;
    balance += their_balance;
    notes_[other] = their_note;
  }
  return differences == 0 && balance == 0;
}

// The algorithms read a range of every input before they write that range of any output, so an
// output that is exactly an input is safe. Any other overlap is not.
void Exchange::copy_inputs_if_at_risk() {
  const auto at_risk = [this](const Region& input) {
    return std::ranges::any_of(outputs_, [&](const Region& output) {
      return input.may_overlap(output) && !input.same_as(output);
    });
  };
  if (std::ranges::none_of(inputs_, at_risk)) return;
  std::size_t total = 0;
  for (const Region& input : inputs_) total += input.bytes();
  input_copy_.resize(total);
  std::byte* next = input_copy_.data();
  for (Region& input : inputs_) {
    input.read(0, input.bytes(), next);
    input = Region(next, input.bytes());
    next += input.bytes();
  }
}

Task Exchange::report_mismatch(Exchange& exchange) {
  Slots& slots = exchange.slots_;
  const std::size_t room = slots.capacity();
  {
    const std::string mine = describe(*exchange.signed_call_, slots.rank(), slots.size());
    const std::uint64_t length = std::min(mine.size(), room - sizeof length);
    std::memcpy(slots.outbox(room), &length, sizeof length);
    std::memcpy(slots.outbox(room) + sizeof length, mine.data(), length);
  }
  co_await exchange.step();
  std::vector<std::string> descriptions;
  for (int rank = 0; rank < slots.size(); ++rank) {
    std::uint64_t length = 0;
    std::memcpy(&length, slots.inbox(rank, room), sizeof length);
    descriptions.emplace_back(
        reinterpret_cast<const char*>(slots.inbox(rank, room)) + sizeof length, length);
  }
  Disagreement disagreement = explain(descriptions);
  for (int& rank : disagreement.rejected) rank = exchange.members_[rank];
  throw Mismatch(disagreement.message, disagreement.rejected);
}

}  // namespace closeranks::internal
