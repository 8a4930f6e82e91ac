#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "rendezvous/address_exchange.hpp"

namespace closeranks::internal {

/// The exchange through a host program's all-gather. Nothing can end a callback that waits for a
/// rank, so every rank must call it equally often: twice, also on one host and also to report a
/// failure. All ranks stop early after a round that shows a failure to them all.
class CallbackExchange final : public AddressExchange {
 public:
  using Callback = std::function<void(std::span<const std::byte> mine, std::span<std::byte> all)>;

  CallbackExchange(const Callback& callback, int rank, int size)
      : callback_(callback), rank_(rank), size_(size) {}

  std::vector<std::string> all_gather(const std::string& mine, const Waiter& waiter) override;
  void skip_round() override;
  /// Takes this rank's part in the next round, if there is one.
  void report_failure(const std::string& cause) override;

 private:
  struct Block;

  std::vector<Block> call(const std::string& payload, bool failed);
  std::vector<std::string> run_round(const std::string& payload);

  const Callback& callback_;
  int rank_;
  int size_;
  int rounds_left_ = 2;
};

}  // namespace closeranks::internal
