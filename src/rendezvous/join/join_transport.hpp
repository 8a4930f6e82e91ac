#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "platform/identity.hpp"

// The ways that a sealed knock can take, each with its two ends.
namespace closeranks::internal {

/// A flood must not keep a member from its work.
inline constexpr std::size_t kMostKnocksAtOnce = 4096;

class Knocker {
 public:
  virtual ~Knocker() = default;
  virtual void knock(const std::string& sealed) = 0;
};

class Porter {
 public:
  virtual ~Porter() = default;
  /// Appends what has come, unchecked.
  virtual void collect(std::vector<std::string>& sealed) = 0;
};

std::unique_ptr<Knocker> host_knocker(const JobAddress& job);
std::unique_ptr<Porter> host_porter(const JobAddress& job);

std::unique_ptr<Knocker> network_knocker(const JobAddress& job);
std::unique_ptr<Porter> network_porter(const JobAddress& job);

std::unique_ptr<Knocker> directory_knocker(const JobAddress& job);
std::unique_ptr<Porter> directory_porter(const JobAddress& job);

}  // namespace closeranks::internal
