#include "control/membership_handle.hpp"

#include "control/control_thread.hpp"
#include "control/fault_message.hpp"

namespace closeranks::internal {

void Seat::convene(const Fault& cause) {
  if (convened_.exchange(true)) return;
  Envoy::get().tell_council([group = group_, text = std::string(as_text(encode_fault(cause)))](
                                Council& council) { council.convene(group, text); });
}

void Seat::resign() {
  resigned_ = true;
  evicted_ = true;
  Envoy::get().tell_council([group = group_](Council& council) { council.seal(group, {}); });
}

void Seat::ask_to_shrink(const std::vector<int>& excluded) {
  Envoy::get().tell_council(
      [group = group_, excluded](Council& council) { council.ask_to_shrink(group, excluded); });
}

void Seat::ping(ProcessId process) {
  Envoy::get().tell_council([process](Council& council) { council.detector().ping_soon(process); });
}

void Seat::close() {
  if (!closed_.exchange(true)) Envoy::get().close(group_);
}

}  // namespace closeranks::internal
