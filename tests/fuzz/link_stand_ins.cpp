#include "control/membership_handle.hpp"
#include "stand_ins.hpp"

namespace closeranks::internal {

void Endpoint::start() {
  if (!self_) {
    constexpr std::size_t kPage = 4096;
    any_neighbour = self_ = std::make_shared<Peer>();
    any_neighbour->doorbell_page_ = Mapping(kPage);
  }
}

Network& Network::get() { return *current_network; }

void MembershipHandle::start_agreement(const Fault& /*cause*/) {}

void MembershipHandle::abstain() {}

void MembershipHandle::ping(ProcessId /*process*/) {}

}  // namespace closeranks::internal
