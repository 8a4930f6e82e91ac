#include "transport/net/dial.hpp"

#include <algorithm>
#include <cerrno>

#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "transport/net/stream.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::milliseconds kHeadStart{250};
constexpr std::chrono::milliseconds kFirstRetry{2};
constexpr std::size_t kMostAttemptsPerAddress = 4;

}  // namespace

Dial::Dial(Route route, std::uint64_t self, Purpose purpose, TimePoint others_from)
    : route_(std::move(route)), self_(self), purpose_(purpose), others_from_(others_from) {
  for (const IpAddress& address : route_.addresses) targets_.push_back({address});
}

void Dial::add_interests(std::vector<pollfd>& interests) const {
  for (const Target& target : targets_) {
    for (const PendingConnection& attempt : target.attempts)
      interests.push_back(attempt.interest());
  }
}

std::optional<Dial::Won> Dial::advance(const std::vector<int>& ready, Connector& connector,
                                       TimePoint now) {
  using State = Handshake::State;
  for (Target& target : targets_) {
    for (auto attempt = target.attempts.begin(); attempt != target.attempts.end();) {
      if (std::ranges::binary_search(ready, attempt->socket.get())) attempt->advance();
      const Handshake& handshake = attempt->handshake;
      if (handshake.state() == State::proved) {
        commit_to(*attempt, now);
        attempt->answer(connector.propose(purpose_));
      }
      if (attempt->failed()) {
        fail(target, attempt->error, attempt->failure(), now);
      } else if (handshake.state() != State::decided) {
        ++attempt;
        continue;
      } else if (handshake.decision() == Handshake::Decision::taken) {
        return Won{std::move(*attempt), target.address};
      } else if (handshake.decision() == Handshake::Decision::declined) {
        connector.hear_of(purpose_, handshake.number());
        target.outcome = "it meant to connect to us instead";
      } else {
        connector.link_ended_there();
        target.outcome = "it has given up the link";
      }
      attempt = target.attempts.erase(attempt);
    }
  }
  if (std::exchange(turned_away_, false)) connector.turned_away();
  return std::nullopt;
}

// Only one connection at a time has our proof, so the peer never takes one that we then drop.
void Dial::commit_to(const PendingConnection& chosen, TimePoint now) {
  for (std::size_t index = 0; index < racing_; ++index) {
    Target& target = targets_[index];
    target.attempts.remove_if([&](const PendingConnection& each) { return &each != &chosen; });
    target.started_at = now;
    target.retry_at = kNever;
  }
  next_batch_ = now + kHeadStart;
}

// Only at the likeliest address does it say anything that the process is not there.
void Dial::fail(Target& target, int error, std::string outcome, TimePoint now) {
  constexpr int kMostDoublings = 20;
  target.outcome = std::move(outcome);
  target.retry_at = now + kFirstRetry * (1 << std::min(target.failures++, kMostDoublings));
  if (!std::exchange(target.had_its_turn, true) &&
      std::ranges::all_of(std::span(targets_).first(racing_), &Target::had_its_turn)) {
    next_batch_ = now;
  }
  turned_away_ |=
      &target == targets_.data() && (error == ECONNREFUSED || error == ECONNRESET || error == 0);
}

TimePoint Dial::start_attempts(Clock::duration interval, TimePoint now) {
  if (racing_ > 0) next_batch_ = std::max(next_batch_, others_from_);
  if (racing_ < targets_.size() && now >= next_batch_) {
    racing_ = std::min(2 * racing_ + 1, targets_.size());
    next_batch_ = now + kHeadStart;
  }
  TimePoint next = kNever;
  for (Target& target : std::span(targets_).first(racing_)) {
    const auto due = [&] { return std::min(target.retry_at, target.started_at + interval); };
    if (target.started_at == kNever || now >= due()) start(target, now);
    next = std::min(next, due());
  }
  if (turned_away_) return now;
  return racing_ < targets_.size() ? std::min(next, next_batch_) : next;
}

void Dial::start(Target& target, TimePoint now) {
  std::list<PendingConnection>& attempts = target.attempts;
  target.had_its_turn |= !attempts.empty();
  target.started_at = now;
  target.retry_at = kNever;
  if (attempts.size() == kMostAttemptsPerAddress) {
    // A slow peer gets to the oldest connection first.
    const auto unanswered = std::ranges::find(attempts, false, &PendingConnection::connected);
    attempts.erase(unanswered != attempts.end() ? unanswered : std::next(attempts.begin(), 2));
  }
  try {
    Fd socket = start_connecting(target.address, route_.port);
    short_of_descriptors_ = false;
    if (const int error = errno; !socket) return fail(target, error, describe_errno(error), now);
    if (target.failures == 0) target.outcome = "no answer";
    attempts.emplace_back(
        std::move(socket),
        Handshake::of_dialler(route_.key, self_, route_.process, route_.fabric, purpose_), false);
  } catch (const Error& error) {
    // This says nothing about the address.
    target.outcome = error.what();
    target.retry_at = now + std::chrono::milliseconds(10);
    short_of_descriptors_ = true;
  }
}

bool Dial::held_up() const {
  return short_of_descriptors_ || std::ranges::any_of(targets_, [](const Target& target) {
           return std::ranges::any_of(target.attempts, &PendingConnection::connected);
         });
}

bool Dial::stuck() const {
  const bool only_first = !targets_.empty() && Clock::now() < others_from_;
  const auto allowed = std::span(targets_).first(only_first ? 1 : targets_.size());
  return std::ranges::all_of(allowed, &Target::had_its_turn) && !held_up();
}

std::string Dial::account() const {
  std::vector<std::string> tried;
  tried.reserve(targets_.size());
  for (const Target& target : targets_) {
    tried.push_back(concat(target.address.text(route_.port), " (", target.outcome, ")"));
  }
  return tried.empty() ? "it has no address that this host could use" : "tried " + join(tried);
}

}  // namespace closeranks::internal
