#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "rendezvous/store/kv_backend.hpp"

namespace closeranks::internal {

/// One file for each key, in a private folder of a directory that all hosts share.
class DirectoryBackend final : public KvBackend {
 public:
  DirectoryBackend(const std::string& directory, const std::string& job);
  ~DirectoryBackend() override;

  void post(const std::string& key, const std::string& value) override;
  void post_first(const std::string& key, const std::string& value) override;
  std::optional<std::string> read(const std::string& key) override;
  void erase(const std::string& key) override;
  void clear() override;

 private:
  std::filesystem::path path_of(const std::string& key) const;
  bool publish(const std::string& key, const std::string& value, bool replace) const;
  [[noreturn]] void fail(const char* action) const;

  std::filesystem::path folder_;
};

}  // namespace closeranks::internal
