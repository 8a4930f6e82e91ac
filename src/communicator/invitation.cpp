#include "communicator/invitation.hpp"

#include <algorithm>

namespace closeranks::internal {

Bytes Invitation::encode() const {
  Bytes bytes;
  put(bytes, id);
  put<std::uint8_t>(bytes, elastic ? 1 : 0);
  put(bytes, ever);
  put_list(bytes, members);
  for (const FullCard& card : cards) put_list(bytes, card.encode());
  return bytes;
}

Invitation Invitation::decode(ByteSpan bytes) {
  Reader reader(bytes);
  Invitation invitation{reader.get<GroupId>(), reader.get<std::uint8_t>() != 0, reader.get<int>(),
                        reader.get_list<int>()};
  for (const int member : invitation.members) {
    if (member < 0 || member >= invitation.ever) throw Error("a peer sent a malformed invitation");
    invitation.cards.push_back(FullCard::decode(std::string(as_text(reader.take_list()))));
  }
  return invitation;
}

Roster Invitation::roster() const {
  const auto own =
      std::ranges::find(cards, Endpoint::get().address().process,
                        [](const FullCard& full) { return full.card.address.process; });
  if (own == cards.end()) throw Error("a peer sent an invitation for another process");
  return {id, static_cast<int>(own - cards.begin()), members, elastic, members, ever};
}

}  // namespace closeranks::internal
