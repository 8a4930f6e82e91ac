#include "transport/net/connections.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "base/log.hpp"
#include "base/system.hpp"
#include "transport/net/tls_stream.hpp"
#include "transport/ucx/ucx.hpp"

namespace closeranks::internal {
namespace {

// No firewall forgets the connection, and only an outage of several limits breaks it.
void keep_link_alive(const Fd& socket, Clock::duration heartbeat_limit) {
  constexpr int kMostProbes = 12;
  const auto half = std::chrono::duration_cast<std::chrono::seconds>(heartbeat_limit / 2);
  const int seconds = static_cast<int>(std::clamp<std::int64_t>(half.count(), 1, 30));
  const int enabled = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_KEEPIDLE, &seconds, sizeof seconds);
  setsockopt(socket.get(), IPPROTO_TCP, TCP_KEEPINTVL, &seconds, sizeof seconds);
  setsockopt(socket.get(), IPPROTO_TCP, TCP_KEEPCNT, &kMostProbes, sizeof kMostProbes);
  setsockopt(socket.get(), SOL_SOCKET, SO_KEEPALIVE, &enabled, sizeof enabled);
}

}  // namespace

Connections::Connections(std::shared_ptr<Link> link, const LinkServices& services,
                         LinkSettings settings, bool& first_choice_works)
    : link_(std::move(link)),
      services_(services),
      settings_(settings),
      first_choice_works_(first_choice_works),
      connector_(settings.heartbeat_limit, settings.self < link_->process()) {}

void Connections::set_route(const Route& route) {
  constexpr std::chrono::minutes kTimeForNewcomer{10};
  route_ = route;
  if (route.opening == Opening::to_probe) connector_.allow_for_opening(kTimeForNewcomer);
}

void Connections::add_interests(std::vector<pollfd>& interests) const {
  if (dial_) dial_->add_interests(interests);
}

void Connections::accept_or_decline(PendingConnection& incoming, TimePoint now) {
  using Decision = Handshake::Decision;
  const Purpose purpose = incoming.handshake.purpose();
  const bool admitted = connector_.admits(purpose, incoming.handshake.number());
  connector_.hear_of(purpose, incoming.handshake.number());
  // If this process dies once the peer has the answer, the peer must get a FIN.
  close_by_reset(incoming.socket, !admitted);
  incoming.answer(connector_.highest(purpose), admitted ? Decision::taken : Decision::declined);
  if (admitted && !incoming.failed()) take(incoming, false, now);
}

void Connections::take(PendingConnection& connection, bool dialled_here, TimePoint now) {
  const Purpose purpose = connection.handshake.purpose();
  if (dial_ && dial_->purpose() == purpose) dial_.reset();
  if (!dialled_here) address_ = peer_address_of(connection.socket);
  keep_link_alive(connection.socket, settings_.heartbeat_limit);
  connector_.connected(purpose, dialled_here, now);
  if (purpose == Purpose::liveness) return take_liveness(connection.release());
  if (dialled_here && link_->state() != Link::State::open) note_address();
  take_data(connection.release(), connection.handshake, dialled_here);
}

void Connections::take_liveness(Fd socket) {
  drop_liveness();
  liveness_ = std::move(socket);
  link_->expect_end(false);
  epoll_event event{EPOLLRDHUP | EPOLLONESHOT, {}};
  event.data.u64 = link_->process();
  epoll_ctl(services_.epoll, EPOLL_CTL_ADD, liveness_.get(), &event);
}

void Connections::drop_liveness() {
  if (!liveness_) return;
  epoll_ctl(services_.epoll, EPOLL_CTL_DEL, liveness_.get(), nullptr);
  close_by_reset(liveness_, true);
  liveness_.reset();
}

void Connections::take_data(Fd socket, const Handshake& handshake, bool dialled_here) {
  const bool ucx = handshake.fabric() == Fabric::ucx;
  const std::string description = concat(ucx                 ? "UCX"
                                         : settings_.encrypt ? "TLS"
                                                             : "TCP",
                                         " to ", address_ ? address_->text() : "a closed socket");
  if (link_->state() == Link::State::open) {
    log_line(LogLevel::info, "a link has resumed: ", description);
  } else {
    log_line(LogLevel::debug, "a link has opened: ", description);
  }
  try {
    if (ucx) connector_.forbid_resuming();
    auto stream = ucx ? make_ucx_stream(std::move(socket)) : make_tcp_stream(std::move(socket));
    if (settings_.encrypt) {
      const auto role = dialled_here ? TlsSession::Role::client : TlsSession::Role::server;
      stream = make_tls_stream(std::move(stream), role, handshake.session_key());
    }
    link_->attach(std::move(stream), description);
  } catch (const Error& error) {
    // OpenSSL may have the memory by the next connection.
    link_->set_trouble(error.what());
    if (ucx) link_->end();
  }
}

void Connections::check_liveness() {
  if (!liveness_) return;
  char byte = 0;
  const ssize_t got = recv(liveness_.get(), &byte, 1, 0);
  if (got < 0 && errno == EAGAIN) return;
  drop_liveness();
  connector_.liveness_ended(got == 0);
  link_->expect_end(got == 0);
  // What an earlier dial has met says nothing about this end.
  dial_.reset();
  link_->pump();
}

// A link stays on its network, since the others may be far slower.
Route Connections::route_to_dial() const {
  Route route = route_.value();
  if (address_ && std::ranges::count(route.addresses, *address_) != 0)
    route.addresses = {*address_};
  return route;
}

// Once the first choice has worked for one link, a failure there is most likely an outage, and
// must not move this link to a slower network for good.
bool Connections::prefers_first_address() const {
  return first_choice_works_ && route_ && route_->opening == Opening::on_demand;
}

void Connections::note_address() {
  const IpAddress& first = route_.value().addresses.front();
  if (address_ == first) return;
  log_line(prefers_first_address() ? LogLevel::warning : LogLevel::info, "a link goes to ",
           address_.value().text(), ", because ", first.text(), " could not be reached");
}

TimePoint Connections::advance(const std::vector<int>& ready, TimePoint now) {
  if (auto won = dial_ ? dial_->advance(ready, connector_, now) : std::nullopt) {
    address_ = won->address;
    take(won->connection, true, now);
  }
  if (route_ && address_ && !route_->addresses.empty())
    first_choice_works_ |= route_->addresses.front() == address_;
  const Connector::Plan plan =
      connector_.advance(now, link_->connection(), dial_ && dial_->held_up());
  if (dial_ && (now >= next_report_ || plan.end == Connector::End::unreachable)) report_dial(now);
  if (plan.end != Connector::End::none) link_->end(plan.end == Connector::End::died);
  if (link_->state() == Link::State::ended) {
    finish();
    return kNever;
  }
  if (dial_ && dial_->purpose() != plan.dial) dial_.reset();
  if (!dial_ && plan.dial && route_) {
    const TimePoint others_from =
        now + settings_.heartbeat_limit * (prefers_first_address() ? 3 : 0) / 5;
    dial_.emplace(route_to_dial(), settings_.self, *plan.dial, others_from);
  }
  return dial_ ? dial_->start_attempts(plan.interval, now) : kNever;
}

// The peer may be able to dial although it cannot be dialled, or others may know of its death.
void Connections::report_dial(TimePoint now) {
  next_report_ = now + std::chrono::milliseconds(10);
  const bool first = link_->state() != Link::State::open;
  const char* advice =
      "; if it is running, set CLOSERANKS_INTERFACE to an interface that joins the hosts, or "
      "CLOSERANKS_PORTS to ports that their firewalls let through";
  link_->set_trouble(dial_->account() + (first ? advice : ""), dial_->stuck());
  if (!first || !dial_->stuck() || now < next_request_) return;
  next_request_ = now + 4 * connector_.interval();
  services_.mailbox.drop({Mailbox::Item::Kind::undialled, link_->process()});
}

void Connections::finish() {
  using Kind = Mailbox::Item::Kind;
  dial_.reset();
  drop_liveness();
  if (std::exchange(finished_, true)) return;
  services_.mailbox.drop({link_->died() ? Kind::died : Kind::lost_touch, link_->process()});
}

}  // namespace closeranks::internal
