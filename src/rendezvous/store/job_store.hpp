#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/waiter.hpp"
#include "platform/identity.hpp"
#include "rendezvous/store/store.hpp"

namespace closeranks::internal {

/// The store at a job's rendezvous address. It opens at its first use, so that the wait for rank 0
/// and the first all-gather share one deadline.
class JobStore final : public Store {
 public:
  JobStore(Identity identity, std::chrono::duration<double> timeout);

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;
  /// Throws Error if the ranks disagree on the size of the job.
  bool lost() const override;
  void keep_connected() override { opened().keep_connected(); }
  bool mirrored() const override { return store_ && store_->mirrored(); }

 private:
  Store& opened();
  void compare_sizes();
  std::optional<std::string> await(const std::string& key);

  Identity identity_;
  Waiter waiter_;
  std::unique_ptr<Store> store_;
};

}  // namespace closeranks::internal
