#include "lifecycle/join_grant.hpp"

#include <algorithm>

namespace closeranks::internal {

Bytes Invitation::encode() const {
  Bytes bytes;
  put(bytes, id);
  put<std::uint8_t>(bytes, elastic ? 1 : 0);
  put(bytes, width);
  put(bytes, next_id);
  put_list(bytes, members);
  put_list(bytes, origins);
  for (const FullCard& card : cards) put_list(bytes, card.encode());
  return bytes;
}

Invitation Invitation::decode(ByteSpan bytes) {
  Reader reader(bytes);
  Invitation invitation{reader.get<GroupId>(),  reader.get<std::uint8_t>() != 0,
                        reader.get<int>(),      reader.get<int>(),
                        reader.get_list<int>(), reader.get_list<int>()};
  for (std::size_t rank = 0; rank < invitation.members.size(); ++rank) {
    if (rank >= invitation.origins.size() || invitation.origins[rank] < 0 ||
        invitation.origins[rank] >= invitation.width) {
      throw Error("a peer sent a malformed invitation");
    }
    invitation.cards.push_back(FullCard::decode(std::string(as_text(reader.take_list()))));
  }
  return invitation;
}

void Invitation::add_newcomer(const FullCard& card) {
  int origin = 0;
  while (std::ranges::count(origins, origin) != 0) ++origin;
  width = std::max(width, origin + 1);
  origins.push_back(origin);
  members.push_back(next_id++);
  cards.push_back(card);
}

Roster Invitation::roster() const {
  const auto own =
      std::ranges::find(cards, Endpoint::get().address().process,
                        [](const FullCard& full) { return full.card.address.process; });
  if (own == cards.end()) throw Error("a peer sent an invitation for another process");
  return {id, static_cast<int>(own - cards.begin()), members, elastic, origins, width, next_id};
}

}  // namespace closeranks::internal
