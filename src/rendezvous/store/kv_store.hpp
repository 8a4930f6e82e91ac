#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/waiter.hpp"
#include "platform/identity.hpp"
#include "rendezvous/store/kv_backend.hpp"
#include "rendezvous/store/store.hpp"

namespace closeranks::internal {

/// A fresh store on a board that may be stale. Rank 0 draws a random prefix for the keys. Every
/// other rank posts a random ticket and learns the prefix from rank 0's answer to that ticket,
/// which no earlier job can have given.
class KvStore final : public Store {
 public:
  KvStore(std::unique_ptr<KvBackend> backend, const Identity& identity, const Waiter& waiter);
  ~KvStore() override;

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;
  /// A rank 0 that was killed goes unnoticed.
  bool lost() const override;

 private:
  void ask_for_prefix(const Waiter& waiter);
  void answer_tickets();
  void close_as_rank_0();
  std::string presence_key(int rank) const;

  std::unique_ptr<KvBackend> backend_;
  int rank_;
  std::string prefix_;
  std::vector<std::string> answered_tickets_;  ///< By rank.
  std::vector<int> awaited_;
  TimePoint next_answers_;
};

}  // namespace closeranks::internal
