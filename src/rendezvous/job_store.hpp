#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include "base/handles.hpp"
#include "base/patience.hpp"
#include "platform/identity.hpp"
#include "rendezvous/entries.hpp"
#include "rendezvous/store.hpp"
#include "rendezvous/store_server.hpp"

namespace closeranks::internal {

/// The store of a job that brings none of its own. Rank 0 serves it while this object lives.
class JobStore final : public Store {
 public:
  JobStore(const Identity& identity, const Patience& patience);

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;
  bool lost() const override { return reader_.ended(); }

 private:
  const Patience& patience_;
  std::optional<StoreServer> server_;
  Fd socket_;
  EntryReader reader_;
  std::unordered_map<std::string, std::string> entries_;
};

}  // namespace closeranks::internal
