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

BoardStore::BoardStore(std::unique_ptr<Board> board, const Identity& identity,
                       const Patience& patience)
    : board_(std::move(board)), rank_(identity.rank) {
  if (rank_ == 0) {
    prefix_ = concat(random_word(), "/");
    answered_tickets_.resize(identity.size);
    awaited_.resize(identity.size - 1);
    std::iota(awaited_.begin(), awaited_.end(), 1);
    board_->post(presence_key(0), "1");
    return;
  }
  try {
    ask_for_prefix(patience);
  } catch (...) {
    attempt([&] { board_->erase(ticket_key(rank_)); });
    throw;
  }
}

BoardStore::~BoardStore() {
  attempt([&] {
    board_->erase(presence_key(rank_));
    if (rank_ == 0) close_as_rank_0();
  });
}

void BoardStore::ask_for_prefix(const Patience& patience) {
  const std::string ticket = concat(random_word());
  do {
    if (auto prefix = board_->read(answer_key(ticket))) {
      prefix_ = std::move(*prefix);
      board_->post_first(presence_key(rank_), "1");
      board_->erase(ticket_key(rank_));
      return;
    }
    // The rank 0 of an earlier attempt may have cleared the board.
    if (board_->read(ticket_key(rank_)) != ticket) board_->post(ticket_key(rank_), ticket);
  } while (patience.pause());
  throw Timeout(concat("init timed out after ", patience.timeout().count(),
                       " s waiting for rank 0, with the same WORLD_SIZE and CLOSERANKS_JOB"),
                {0});
}

void BoardStore::answer_tickets() {
  const TimePoint start = Clock::now();
  if (start < next_answers_) return;
  std::erase_if(awaited_, [&](int rank) {
    const auto ticket = board_->read(ticket_key(rank));
    if (ticket && *ticket != answered_tickets_[rank]) {
      board_->post(answer_key(*ticket), prefix_);
      answered_tickets_[rank] = *ticket;
    }
    return !answered_tickets_[rank].empty() && board_->read(presence_key(rank));
  });
  // A roll call asks for every rank's key, and a round of answers for each would be quadratic.
  next_answers_ = start + 2 * (Clock::now() - start);
}

// This wait is short and runs in a destructor, so it does not call check_interrupt().
void BoardStore::close_as_rank_0() {
  const Deadline deadline(kTimeToReadLastWords);
  for (int rank = 1; rank < std::ssize(answered_tickets_); ++rank) {
    while (!deadline.passed() && board_->read(presence_key(rank))) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
  board_->clear();
}

std::string BoardStore::presence_key(int rank) const { return concat(prefix_, "present/", rank); }

void BoardStore::set(const std::string& key, const std::string& value) {
  board_->post_first(concat(prefix_, "entry/", key), value);
}

std::optional<std::string> BoardStore::get(const std::string& key) {
  answer_tickets();
  return board_->read(concat(prefix_, "entry/", key));
}

bool BoardStore::lost() const { return rank_ != 0 && !board_->read(presence_key(0)); }

}  // namespace closeranks::internal
