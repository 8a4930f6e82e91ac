// Join requests between hosts: datagrams to the job's port, which is free for UDP even while a
// store serves it for TCP. The master's host may have no member left, so members send beacons
// there, and a newcomer also sends its request to wherever a beacon came from.
#include <deque>
#include <future>

#include "base/socket/udp.hpp"
#include "base/system.hpp"
#include "base/time.hpp"
#include "platform/network/listening.hpp"
#include "rendezvous/join/join_transport.hpp"
#include "rendezvous/join/signing.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kPauseAfterUnknownName{2};
constexpr std::size_t kMostMemberHosts = 8;

/// Looks a name up until it is known, and never waits for the resolver.
class HostAddresses {
 public:
  explicit HostAddresses(std::string host) : host_(std::move(host)) {
    if (const auto literal = IpAddress::parse(host_)) known_ = {*literal};
  }

  const std::vector<IpAddress>& so_far() {
    if (answer_.valid()) {
      if (answer_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return known_;
      known_ = answer_.get();
      next_question_ = Clock::now() + kPauseAfterUnknownName;
    } else if (known_.empty() && Clock::now() >= next_question_) {
      const auto promise = std::make_shared<std::promise<std::vector<IpAddress>>>();
      start_thread("cr-resolve", [promise, host = host_] {
        promise->set_value(resolve(host));
      }).detach();
      answer_ = promise->get_future();
    }
    return known_;
  }

 private:
  std::string host_;
  std::vector<IpAddress> known_;
  std::future<std::vector<IpAddress>> answer_;
  TimePoint next_question_;
};

/// The job's port on this host, and on the master's.
class JobPort {
 public:
  explicit JobPort(const RendezvousAddress& place) : number_(place.port), master_(place.host) {}

  std::vector<Datagram> receive() {
    open();
    std::vector<Datagram> received;
    for (const Fd& socket : sockets_) {
      while (received.size() < kMostRequestsAtOnce) {
        auto datagram = receive_datagram(socket, kLongestSigned);
        if (!datagram) break;
        received.push_back(std::move(*datagram));
      }
    }
    return received;
  }

  void send(const IpAddress& host, const std::string& signed_bytes) const {
    send_datagram(host, number_, signed_bytes);
  }

  void send_to_master(const std::string& signed_bytes) {
    for (const IpAddress& address : master_.so_far()) send(address, signed_bytes);
  }

 private:
  /// The addresses to listen on can change once, when the master's name has resolved.
  void open() {
    const bool was_resolved = std::exchange(resolved_, !master_.so_far().empty());
    if (!sockets_.empty() && was_resolved == resolved_) return;
    const std::vector<IpAddress> wanted = addresses_for_job_port(master_.so_far());
    if (std::exchange(addresses_, wanted) == wanted && !sockets_.empty()) return;
    sockets_.clear();
    if (wanted.empty()) sockets_.push_back(share_udp_port(number_));
    for (const IpAddress& address : wanted) sockets_.push_back(share_udp_port(address, number_));
    std::erase_if(sockets_, [](const Fd& socket) { return !socket; });
  }

  std::uint16_t number_;
  HostAddresses master_;
  bool resolved_ = false;
  std::vector<IpAddress> addresses_;
  std::vector<Fd> sockets_;
};

class UdpJoinClient final : public JoinClient {
 public:
  explicit UdpJoinClient(const JobAddress& job) : key_(job.key), port_(job.place) {}

  void send_request(const std::string& signed_bytes) override {
    for (const Datagram& datagram : port_.receive()) {
      if (verify(key_, JoinMessage::beacon, datagram.bytes)) remember(datagram.sender);
    }
    port_.send_to_master(signed_bytes);
    for (const IpAddress& host : member_hosts_) port_.send(host, signed_bytes);
  }

 private:
  void remember(const IpAddress& host) {
    std::erase(member_hosts_, host);
    member_hosts_.push_back(host);
    if (member_hosts_.size() > kMostMemberHosts) member_hosts_.pop_front();
  }

  std::string key_;
  JobPort port_;
  std::deque<IpAddress> member_hosts_;
};

class UdpJoinServer final : public JoinServer {
 public:
  explicit UdpJoinServer(const JobAddress& job)
      : beacon_(sign(job.key, JoinMessage::beacon, "")), port_(job.place) {}

  void collect(std::vector<std::string>& signed_bytes) override {
    for (Datagram& datagram : port_.receive()) signed_bytes.push_back(std::move(datagram.bytes));
    port_.send_to_master(beacon_);
  }

 private:
  std::string beacon_;
  JobPort port_;
};

}  // namespace

std::unique_ptr<JoinClient> udp_join_client(const JobAddress& job) {
  return std::make_unique<UdpJoinClient>(job);
}

std::unique_ptr<JoinServer> udp_join_server(const JobAddress& job) {
  return std::make_unique<UdpJoinServer>(job);
}

}  // namespace closeranks::internal
