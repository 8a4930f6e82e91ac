#include "control/membership_handle.hpp"

#include "control/control_thread.hpp"
#include "control/fault_message.hpp"

namespace closeranks::internal {

void MembershipHandle::start_agreement(const Fault& cause) {
  if (agreement_started_.exchange(true)) return;
  ControlThread::get().post_to_protocol(
      [group = group_, text = std::string(as_text(encode_fault(cause)))](
          MembershipProtocol& protocol) { protocol.start_agreement(group, text); });
}

void MembershipHandle::abstain() {
  abstained_ = true;
  evicted_ = true;
  ControlThread::get().post_to_protocol(
      [group = group_](MembershipProtocol& protocol) { protocol.seal(group, {}); });
}

void MembershipHandle::ask_to_shrink(const std::vector<int>& excluded) {
  ControlThread::get().post_to_protocol([group = group_, excluded](MembershipProtocol& protocol) {
    protocol.ask_to_shrink(group, excluded);
  });
}

void MembershipHandle::ping(ProcessId process) {
  ControlThread::get().post_to_protocol(
      [process](MembershipProtocol& protocol) { protocol.detector().ping_soon(process); });
}

void MembershipHandle::close() {
  if (!closed_.exchange(true)) ControlThread::get().close(group_);
}

}  // namespace closeranks::internal
