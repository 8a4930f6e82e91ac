#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "transport/net/channel.hpp"

namespace closeranks::internal {

/// By rank; null for those that share memory with this one.
using Links = std::vector<std::shared_ptr<Link>>;

/// A communicator's channels of one traffic class, made as needed. For one thread at a time.
class Channels {
 public:
  Channels(const Links& links, GroupId group, TrafficClass traffic_class)
      : links_(links), group_(group), traffic_class_(traffic_class), channels_(links.size()) {}

  bool remote(int rank) const { return links_[rank] != nullptr; }

  Channel& operator[](int rank) {
    if (!channels_[rank]) channels_[rank].emplace(links_[rank], group_, traffic_class_);
    return *channels_[rank];
  }

  void abandon() {
    for (std::optional<Channel>& channel : channels_) {
      if (channel) channel->abandon();
    }
  }

 private:
  const Links& links_;
  GroupId group_;
  TrafficClass traffic_class_;
  std::vector<std::optional<Channel>> channels_;
};

}  // namespace closeranks::internal
