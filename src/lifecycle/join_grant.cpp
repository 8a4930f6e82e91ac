#include "lifecycle/join_grant.hpp"

#include <algorithm>

namespace closeranks::internal {

Bytes JoinGrant::encode() const {
  Bytes bytes;
  put(bytes, id);
  put<std::uint8_t>(bytes, elastic ? 1 : 0);
  put(bytes, width);
  put(bytes, next_id);
  put_list(bytes, members);
  put_list(bytes, origins);
  for (const FullPeerInfo& info : infos) put_list(bytes, info.encode());
  return bytes;
}

JoinGrant JoinGrant::decode(ByteSpan bytes) {
  Reader reader(bytes);
  JoinGrant grant{reader.get<GroupId>(), reader.get<std::uint8_t>() != 0, reader.get<int>(),
                  reader.get<int>(),     reader.get_list<int>(),          reader.get_list<int>()};
  for (std::size_t rank = 0; rank < grant.members.size(); ++rank) {
    if (rank >= grant.origins.size() || grant.origins[rank] < 0 ||
        grant.origins[rank] >= grant.width) {
      throw Error("a peer sent a malformed join grant");
    }
    grant.infos.push_back(FullPeerInfo::decode(std::string(as_text(reader.take_list()))));
  }
  return grant;
}

void JoinGrant::add_newcomer(const FullPeerInfo& info) {
  int origin = 0;
  while (std::ranges::count(origins, origin) != 0) ++origin;
  width = std::max(width, origin + 1);
  origins.push_back(origin);
  members.push_back(next_id++);
  infos.push_back(info);
}

Group JoinGrant::group() const {
  const auto own =
      std::ranges::find(infos, Endpoint::get().address().process,
                        [](const FullPeerInfo& full) { return full.info.address.process; });
  if (own == infos.end()) throw Error("a peer sent a join grant for another process");
  return {id, static_cast<int>(own - infos.begin()), members, elastic, origins, width, next_id};
}

}  // namespace closeranks::internal
