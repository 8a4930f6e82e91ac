#include "rendezvous/store_exchange.hpp"

#include <cstdlib>
#include <numeric>

#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

// Rank 0 may take the store with it, so it first tells the others that time has run out.
const char* const kGaveUp = "gave-up";
constexpr std::size_t kLongestFailure = 500;

std::string info_key(int round, int rank) { return concat("peer/", round, "/", rank); }

}  // namespace

std::vector<std::string> StoreExchange::all_gather(const std::string& mine, const Waiter& waiter) {
  if (members_.size() == 1) return {mine};
  const int round = rounds_++;
  store_.set(info_key(round, rank_), mine);
  std::vector<std::string> infos(members_.size());
  std::vector<int> absent(members_.size());
  std::iota(absent.begin(), absent.end(), 0);
  do {
    const bool lost = store_.lost();
    const bool gave_up = store_.get(kGaveUp).has_value();
    std::erase_if(absent, [&](int other) {
      if (auto found = store_.get(info_key(round, other))) infos[other] = std::move(*found);
      return !infos[other].empty();
    });
    if (!infos[rank_].empty() && infos[rank_] != mine) {
      throw Error(concat("init: two processes claim to be rank ", rank_), {members_[rank_]});
    }
    if (absent.empty()) return infos;
    for (const int other : absent) {
      if (round == 0 || !store_.get(gone_after(info_key(round - 1, other)))) continue;
      throw RankFailure(concat("init failed: rank ", other, " died or exited"), {members_[other]});
    }
    if (gave_up) break;
    if (lost) throw RankFailure("rank 0 died or left during init", {members_[0]});
  } while (waiter.pause());

  if (rank_ == 0) store_.set(kGaveUp, "1");
  std::vector<int> ids;
  ids.reserve(absent.size());
  for (const int other : absent) ids.push_back(members_[other]);
  throw Timeout(concat("init timed out after ", waiter.timeout().count(), " s waiting for ",
                       name_ranks(absent)),
                ids);
}

void StoreExchange::report_failure(const std::string& cause) {
  if (members_.size() == 1) return;
  store_.set(kFailureKey, concat(rank_, " ", cause).substr(0, kLongestFailure));
}

void StoreExchange::throw_if_peer_failed() {
  const auto failure = members_.size() == 1 ? std::nullopt : store_.get(kFailureKey);
  if (!failure) return;
  const int culprit = std::atoi(failure->c_str());
  if (culprit == rank_ || culprit < 0 || culprit >= std::ssize(members_)) return;
  throw Error("rank " + *failure, {members_[culprit]});
}

}  // namespace closeranks::internal
