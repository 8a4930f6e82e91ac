#pragma once

#include <string>
#include <vector>

#include "base/serialize.hpp"
#include "control/group.hpp"
#include "lifecycle/peer_info.hpp"

// What members and newcomers say to each other in grow().
namespace closeranks::internal {

inline constexpr GroupId kToNewcomers{0, 1};
/// A newcomer's answer goes to the topic that the introduction names.
enum class ToNewcomer : std::uint8_t { introduction, grant };

/// All that a rank needs to form the epoch after grow().
struct JoinGrant {
  Bytes encode() const;
  /// Throws closeranks::Error for malformed bytes.
  static JoinGrant decode(ByteSpan bytes);

  void add_newcomer(const FullPeerInfo& info);
  /// Without routes or tree. Throws closeranks::Error unless the grant lists this process.
  Group group() const;

  GroupId id;
  bool elastic;
  int width;
  int next_id;
  std::vector<int> members;
  std::vector<int> origins;
  std::vector<FullPeerInfo> infos;
};

}  // namespace closeranks::internal
