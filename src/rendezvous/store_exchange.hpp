#pragma once

#include <string>
#include <utility>
#include <vector>

#include "rendezvous/address_exchange.hpp"
#include "rendezvous/store/store.hpp"

namespace closeranks::internal {

/// The exchange through a key-value store. A job of one rank never uses the store.
class StoreExchange final : public AddressExchange {
 public:
  /// `members` holds the ranks' ids, for errors.
  StoreExchange(Store& store, int rank, std::vector<int> members)
      : store_(store), rank_(rank), members_(std::move(members)) {}

  /// Throws Timeout naming the ranks that did not come.
  std::vector<std::string> all_gather(const std::string& mine, const Waiter& waiter) override;
  void report_failure(const std::string& cause) override;
  void throw_if_peer_failed() override;

 private:
  Store& store_;
  int rank_;
  std::vector<int> members_;
  int rounds_ = 0;
};

}  // namespace closeranks::internal
