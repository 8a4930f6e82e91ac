#include "rendezvous/store_exchange.hpp"

#include <cstdlib>
#include <numeric>

#include "base/serialize.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "rendezvous/store/poll_timer.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kLongestFailure = 500;

std::string info_key(int round, int rank) { return concat("peer/", round, "/", rank); }
std::string summary_key(int round) { return concat("summary/", round); }

}  // namespace

std::vector<std::string> StoreExchange::all_gather(const std::string& mine, const Waiter& waiter) {
  if (size() == 1) return {mine};
  store_.set(info_key(++round_, rank_), mine);
  infos_.assign(size(), "");
  read_info(rank_);
  std::vector<int> absent(size());
  std::iota(absent.begin(), absent.end(), 0);
  PollTimer timer(size());
  for (bool in_time = true;; in_time = waiter.pause()) {
    if (in_time && rank_ != 0 && !store_.mirrored() && !timer.due()) continue;
    store_.keep_connected();
    const bool lost = store_.lost();
    const bool summarised = rank_ != 0 && read_summary();
    // An error names all who are absent. Until then rank 0 waits for one rank at a time.
    if (store_.mirrored() || (!summarised && (lost || !in_time))) {
      for (const int other : absent) read_info(other);
    } else if (rank_ == 0) {
      for (const int other : absent) {
        if (!read_info(other)) break;
      }
    }
    std::erase_if(absent, [this](int other) { return !infos_[other].empty(); });
    if (!infos_[rank_].empty() && infos_[rank_] != mine) {
      throw Error(concat("init: two processes claim to be rank ", rank_), {members_[rank_]});
    }
    if (store_.mirrored()) throw_if_gone(absent);
    if (absent.empty() || summarised) break;
    if (lost) throw RankFailure("rank 0 died or left during init", {members_[0]});
    if (!in_time) break;
  }
  // Also when time has run out, because rank 0 may take the store with it.
  if (rank_ == 0) write_summary();
  if (absent.empty()) return std::move(infos_);

  std::vector<int> ids;
  ids.reserve(absent.size());
  for (const int other : absent) ids.push_back(members_[other]);
  throw Timeout(concat("init timed out after ", waiter.timeout().count(), " s waiting for ",
                       name_ranks(absent)),
                ids);
}

bool StoreExchange::read_info(int rank) {
  if (infos_[rank].empty()) infos_[rank] = store_.get(info_key(round_, rank)).value_or("");
  return !infos_[rank].empty();
}

bool StoreExchange::read_summary() {
  const auto summary = store_.get(summary_key(round_));
  if (!summary) return false;
  Reader reader(std::as_bytes(std::span(*summary)));
  if (const auto ranks = reader.get<std::int32_t>(); ranks != size()) {
    throw Error(concat("init: rank 0 expects ", ranks, " ranks, not ", size()), {members_[0]});
  }
  for (auto info = infos_.begin(); info != infos_.end() && !reader.empty(); ++info) {
    *info = as_text(reader.take_list());
  }
  return true;
}

void StoreExchange::write_summary() {
  Bytes summary;
  put<std::int32_t>(summary, size());
  if (!store_.mirrored()) {
    for (const std::string& info : infos_) put_list(summary, info);
  }
  store_.set(summary_key(round_), std::string(as_text(summary)));
}

void StoreExchange::throw_if_gone(const std::vector<int>& absent) {
  for (const int other : absent) {
    if (round_ == 0 || !store_.get(gone_after(info_key(round_ - 1, other)))) continue;
    throw RankFailure(concat("init failed: rank ", other, " died or exited"), {members_[other]});
  }
}

void StoreExchange::report_failure(const std::string& cause) {
  if (size() == 1) return;
  store_.set(kFailureKey, concat(rank_, " ", cause).substr(0, kLongestFailure));
}

void StoreExchange::throw_if_peer_failed() {
  const auto failure = size() == 1 ? std::nullopt : store_.get(kFailureKey);
  if (!failure) return;
  const int culprit = std::atoi(failure->c_str());
  if (culprit == rank_ || culprit < 0 || culprit >= size()) return;
  throw Error("rank " + *failure, {members_[culprit]});
}

void StoreExchange::watch_peers() {
  if (Clock::now() < next_watch_) return;
  throw_if_peer_failed();
  next_watch_ = Clock::now() + PollTimer(store_.mirrored() ? 1 : size()).longest();
}

}  // namespace closeranks::internal
