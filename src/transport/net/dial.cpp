#include "transport/net/dial.hpp"

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::milliseconds kHeadStart{300};
constexpr std::chrono::seconds kTimeForTheOtherDial{2};

}  // namespace

Dial::Dial(Route route, std::uint64_t self)
    : route_(std::move(route)), self_(self), outcomes_(route_.addresses.size(), "not tried yet") {
  for (std::size_t index = 0; index < outcomes_.size(); ++index) untried_.push_back(index);
}

void Dial::add_interests(std::vector<pollfd>& interests) const {
  for (const Attempt& attempt : attempts_) interests.push_back(attempt.connection.interest());
}

void Dial::advance(const std::vector<pollfd>& polled, TimePoint now) {
  attempts_.remove_if([&](Attempt& attempt) {
    if (chosen_ && chosen_ != attempt.address) return true;
    const auto entry = std::ranges::find(polled, attempt.connection.socket.get(), &pollfd::fd);
    return entry != polled.end() && entry->revents != 0 && !goes_on(attempt, now);
  });
  while (!chosen_ && !untried_.empty() && now >= next_start_) start_next(now);
}

void Dial::start_next(TimePoint now) {
  const std::size_t address = untried_.front();
  untried_.pop_front();
  try {
    Fd socket = start_connecting(route_.addresses[address], route_.port);
    outcomes_[address] = socket ? "no answer" : std::generic_category().message(errno);
    if (!socket) return;
    const auto handshake = Handshake::of_dialler(route_.key, self_, route_.process, route_.fabric);
    attempts_.push_back({address, {std::move(socket), handshake, false}});
    next_start_ = now + kHeadStart;
  } catch (const Error& error) {
    // This process is short of descriptors, which says nothing about the address.
    outcomes_[address] = error.what();
    untried_.push_front(address);
    next_start_ = now + std::chrono::milliseconds(10);
  }
}

bool Dial::goes_on(Attempt& attempt, TimePoint now) {
  PendingConnection& connection = attempt.connection;
  connection.advance();
  // Only one connection gets our proof, so the peer never has two to choose from.
  if (connection.handshake.state() == Handshake::State::proved) {
    chosen_ = attempt.address;
    connection.answer();
  }
  const Handshake::State state = connection.handshake.state();
  if (state == Handshake::State::accepted) {
    won_ = std::move(connection.socket);
    return false;
  }
  const bool declined = state == Handshake::State::declined;
  if (!declined && !connection.failed()) return true;

  // A peer declines if its own dial has priority, and resets if too many connections were waiting.
  outcomes_[attempt.address] =
      declined ? "it meant to connect to us instead" : connection.failure();
  if ((declined || connection.error == ECONNRESET) && retries_left_-- > 0) {
    untried_.push_back(attempt.address);
  }
  next_start_ = declined ? now + kTimeForTheOtherDial : now;
  chosen_.reset();
  return false;
}

std::string Dial::account() const {
  std::vector<std::string> tried;
  for (std::size_t index = 0; index < outcomes_.size(); ++index) {
    tried.push_back(concat(route_.addresses[index].text(route_.port), " (", outcomes_[index], ")"));
  }
  return concat(
      tried.empty() ? "it has no address that this host could use" : "tried ", join(tried),
      "; if it is running, set CLOSERANKS_INTERFACE to an interface that joins the hosts");
}

}  // namespace closeranks::internal
