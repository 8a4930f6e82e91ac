#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "runtime/p2p/protocol.hpp"

namespace closeranks::internal {

/// The posted receives and the unexpected messages of a communicator. A match is the oldest with
/// the right source and tag, and takes logarithmic time.
class TagMatcher {
 public:
  struct Unexpected {
    int source;
    Envelope envelope;
    std::vector<std::byte> body;
  };

  explicit TagMatcher(int size) : posted_for_(size + 1) {}

  void post(Transfer& receive);
  /// Null if no posted receive matches.
  Transfer* take_receive(int source, std::int64_t tag);
  void forget_receives();
  /// Whether a posted receive names exactly `source`, which may be any_source.
  bool posted_for(int source) const { return posted_for_[source + 1] != 0; }

  void keep(int source, const Envelope& envelope, std::span<const std::byte> body);
  std::optional<Unexpected> take_message(int source, std::int64_t tag);
  /// Calls visit(message) for each, and drops them.
  template <class Visit>
  void drop_messages(Visit&& visit) {
    for (const auto& [key, message] : std::exchange(unexpected_, {})) visit(message.second);
  }

 private:
  /// By tag and source, and then in order of arrival, which the first of each pair counts.
  template <class Item>
  using Queues = std::multimap<std::pair<std::int64_t, int>, std::pair<std::uint64_t, Item>>;

  Queues<Transfer*> posted_;
  Queues<Unexpected> unexpected_;
  std::vector<std::size_t> posted_for_;
  std::uint64_t arrivals_ = 0;
};

}  // namespace closeranks::internal
