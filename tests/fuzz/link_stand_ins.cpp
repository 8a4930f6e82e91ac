#include "communicator/family.hpp"
#include "communicator/seat.hpp"
#include "platform/launcher_link.hpp"
#include "stand_ins.hpp"

namespace closeranks::internal {

Endpoint& Endpoint::get() {
  auto& endpoint = per_process<Endpoint>();
  if (!endpoint.self_) {
    constexpr std::size_t kPage = 4096;
    any_neighbour = endpoint.self_ = std::make_shared<Peer>();
    any_neighbour->doorbell_page_ = Mapping(create_shared_memory("doorbell", kPage), kPage);
  }
  return endpoint;
}

Network& Network::get() { return *current_network; }

void Seat::convene(const Fault& /*cause*/) {}

void Seat::resign() {}

void Family::take_parcel(ProcessId /*sender*/, ByteSpan /*parcel*/) {}

void Seat::ping(ProcessId /*process*/) {}

void tell_launcher_of_loss(const std::vector<int>& /*members*/) {}

}  // namespace closeranks::internal
