#include "control/fault_message.hpp"

#include <algorithm>

namespace closeranks::internal {

Bytes encode_fault(const Fault& fault) {
  Bytes bytes;
  put(bytes, fault.kind);
  put_list(bytes, fault.members);
  put_list(bytes, fault.message);
  return bytes;
}

Fault decode_fault(ByteSpan bytes) {
  Reader reader(bytes);
  Fault fault{reader.get<Fault::Kind>(), reader.get_list<int>(),
              std::string(as_text(reader.take_list()))};
  if (fault.kind > Fault::Kind::other) throw Error("a peer sent a malformed fault");
  return fault;
}

Bytes FaultMessage::encode() const {
  Bytes bytes;
  put(bytes, kind);
  put(bytes, call);
  put_list(bytes, late);
  put_list(bytes, behind);
  append(bytes, encode_fault(fault));
  return bytes;
}

FaultMessage FaultMessage::decode(ByteSpan bytes, int size) {
  Reader reader(bytes);
  FaultMessage message{reader.get<Kind>(),
                       reader.get<std::uint64_t>(),
                       {},
                       reader.get_list<int>(),
                       reader.get_list<int>()};
  message.fault = decode_fault(reader.rest());
  const auto stranger = [size](int rank) { return rank < 0 || rank >= size; };
  if (message.kind > Kind::answer || std::ranges::any_of(message.late, stranger) ||
      std::ranges::any_of(message.behind, stranger)) {
    throw Error("a peer sent a malformed fault message");
  }
  return message;
}

}  // namespace closeranks::internal
