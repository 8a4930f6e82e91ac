#include "communicator/bulletin.hpp"

#include <algorithm>

namespace closeranks::internal {

Bytes Bulletin::encode() const {
  Bytes bytes;
  put(bytes, kind);
  put(bytes, call);
  put(bytes, fault.kind);
  put_list(bytes, fault.ranks);
  put_list(bytes, fault.message);
  return bytes;
}

Bulletin Bulletin::decode(ByteSpan bytes, int size) {
  Reader reader(bytes);
  Bulletin bulletin{reader.get<Kind>(), reader.get<std::uint64_t>()};
  bulletin.fault.kind = reader.get<Fault::Kind>();
  bulletin.fault.ranks = reader.get_list<int>();
  bulletin.fault.message = as_text(reader.take_list());
  const auto stranger = [size](int rank) { return rank < 0 || rank >= size; };
  if (bulletin.kind > Kind::answer || bulletin.fault.kind > Fault::Kind::other ||
      std::ranges::any_of(bulletin.fault.ranks, stranger)) {
    throw Error("a peer sent a malformed bulletin");
  }
  return bulletin;
}

}  // namespace closeranks::internal
