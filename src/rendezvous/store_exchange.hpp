#pragma once

#include <string>
#include <utility>
#include <vector>

#include "rendezvous/address_exchange.hpp"
#include "rendezvous/store/store.hpp"

namespace closeranks::internal {

/// The exchange through a key-value store. In a round each rank sets one key, and rank 0 reads them
/// all and sets a summary, which is the only key that the others poll. In a mirrored store reads
/// are free, so there every rank reads every key. A job of one rank never uses the store.
class StoreExchange final : public AddressExchange {
 public:
  /// `members` holds the ranks' ids, for errors.
  StoreExchange(Store& store, int rank, std::vector<int> members)
      : store_(store), rank_(rank), members_(std::move(members)) {}

  /// Throws Timeout naming the ranks that did not come.
  std::vector<std::string> all_gather(const std::string& mine, const Waiter& waiter) override;
  void report_failure(const std::string& cause) override;
  void throw_if_peer_failed() override;
  void watch_peers() override;

 private:
  int size() const { return static_cast<int>(members_.size()); }
  bool read_info(int rank);
  bool read_summary();
  void write_summary();
  void throw_if_gone(const std::vector<int>& absent);

  Store& store_;
  int rank_;
  std::vector<int> members_;
  int round_ = -1;
  std::vector<std::string> infos_;  ///< Of this round, by rank. Empty until the rank has come.
  TimePoint next_watch_;
};

}  // namespace closeranks::internal
