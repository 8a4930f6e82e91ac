#include "rendezvous/store/kv_store.hpp"

#include <numeric>
#include <thread>

#include "base/system.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kTimeToReadLastWords{1};

std::string ticket_key(int rank) { return concat("ticket/", rank); }
std::string answer_key(const std::string& ticket) { return "answer/" + ticket; }

/// For tidying, whose failure or interruption must not hide how the meeting ended.
template <class Action>
bool attempt(const Action& action) {
  try {
    action();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

KvStore::KvStore(std::unique_ptr<KvBackend> backend, const Identity& identity, const Waiter& waiter)
    : backend_(std::move(backend)), rank_(identity.rank) {
  if (rank_ == 0) {
    prefix_ = concat(random_word(), "/");
    answered_tickets_.resize(identity.size);
    awaited_.resize(identity.size - 1);
    std::iota(awaited_.begin(), awaited_.end(), 1);
    backend_->post(presence_key(0), "1");
    return;
  }
  try {
    ask_for_prefix(waiter);
  } catch (...) {
    attempt([&] { backend_->erase(ticket_key(rank_)); });
    throw;
  }
}

KvStore::~KvStore() {
  attempt([&] {
    backend_->erase(presence_key(rank_));
    if (rank_ == 0) close_as_rank_0();
  });
}

void KvStore::ask_for_prefix(const Waiter& waiter) {
  const std::string ticket = concat(random_word());
  do {
    if (auto prefix = backend_->read(answer_key(ticket))) {
      prefix_ = std::move(*prefix);
      backend_->post_first(presence_key(rank_), "1");
      backend_->erase(ticket_key(rank_));
      return;
    }
    // The rank 0 of an earlier attempt may have cleared the board.
    if (backend_->read(ticket_key(rank_)) != ticket) backend_->post(ticket_key(rank_), ticket);
  } while (waiter.pause());
  throw Timeout(concat("init timed out after ", waiter.timeout().count(),
                       " s waiting for rank 0, with the same WORLD_SIZE and CLOSERANKS_JOB"),
                {0});
}

void KvStore::answer_tickets() {
  const TimePoint start = Clock::now();
  if (start < next_answers_) return;
  std::erase_if(awaited_, [&](int rank) {
    const auto ticket = backend_->read(ticket_key(rank));
    if (ticket && *ticket != answered_tickets_[rank]) {
      backend_->post(answer_key(*ticket), prefix_);
      answered_tickets_[rank] = *ticket;
    }
    return !answered_tickets_[rank].empty() && backend_->read(presence_key(rank));
  });
  // A roll call asks for every rank's key, and a round of answers for each would be quadratic.
  next_answers_ = start + 2 * (Clock::now() - start);
}

// This wait is short and runs in a destructor, so it does not call check_interrupt().
void KvStore::close_as_rank_0() {
  const Deadline deadline(kTimeToReadLastWords);
  for (int rank = 1; rank < std::ssize(answered_tickets_); ++rank) {
    while (!deadline.passed() && backend_->read(presence_key(rank))) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
  backend_->clear();
}

std::string KvStore::presence_key(int rank) const { return concat(prefix_, "present/", rank); }

void KvStore::set(const std::string& key, const std::string& value) {
  backend_->post_first(concat(prefix_, "entry/", key), value);
}

std::optional<std::string> KvStore::get(const std::string& key) {
  answer_tickets();
  return backend_->read(concat(prefix_, "entry/", key));
}

bool KvStore::lost() const { return rank_ != 0 && !backend_->read(presence_key(0)); }

}  // namespace closeranks::internal
