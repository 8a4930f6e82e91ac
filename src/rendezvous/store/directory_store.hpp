#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "base/waiter.hpp"
#include "platform/identity.hpp"
#include "rendezvous/store/poll_timer.hpp"
#include "rendezvous/store/store.hpp"

namespace closeranks::internal {

/// One file for each key, in a private folder of a directory that all hosts share.
///
/// The folder may hold the files of a job that was killed, so rank 0 draws a random prefix for the
/// keys. Every other rank writes a nonce and reads the prefix from rank 0's reply to that nonce,
/// which no earlier job can have written.
class DirectoryStore final : public Store {
 public:
  DirectoryStore(const Identity& identity, const Waiter& waiter);
  ~DirectoryStore() override;

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;
  /// A rank 0 that was killed goes unnoticed.
  bool lost() const override;

 private:
  void ask_for_prefix(const Waiter& waiter);
  void reply_to_nonces();
  void remove_when_unused() const;
  std::string presence_key(int rank) const;

  void overwrite(const std::string& key, const std::string& value) const;
  bool publish(const std::string& key, const std::string& value, bool replace) const;
  std::optional<std::string> read(const std::string& key) const;
  void erase(const std::string& key) const;
  std::filesystem::path path_of(const std::string& key) const;
  [[noreturn]] void fail(const char* action) const;

  std::filesystem::path folder_;
  int rank_;
  PollTimer timer_;
  std::string prefix_;
  std::vector<std::string> answered_nonces_;  ///< By rank.
  std::vector<int> awaited_;
  TimePoint next_replies_;
};

}  // namespace closeranks::internal
