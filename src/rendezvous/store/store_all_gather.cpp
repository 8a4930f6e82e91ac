#include "rendezvous/store/store_all_gather.hpp"

#include <numeric>

#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

// Rank 0 may take the store with it, so it first tells the others that time has run out.
const char* const kGaveUp = "gave-up";

std::string info_key(int round, int rank) { return concat("peer/", round, "/", rank); }

}  // namespace

std::vector<std::string> store_all_gather(Store& store, int round, int rank,
                                          const std::vector<int>& members, const std::string& info,
                                          const Waiter& waiter) {
  store.set(info_key(round, rank), info);
  std::vector<std::string> infos(members.size());
  std::vector<int> absent(members.size());
  std::iota(absent.begin(), absent.end(), 0);
  do {
    const bool lost = store.lost();
    const bool gave_up = store.get(kGaveUp).has_value();
    std::erase_if(absent, [&](int other) {
      if (auto found = store.get(info_key(round, other))) infos[other] = std::move(*found);
      return !infos[other].empty();
    });
    if (!infos[rank].empty() && infos[rank] != info) {
      throw Error(concat("init: two processes claim to be rank ", rank), {members[rank]});
    }
    if (absent.empty()) return infos;
    for (const int other : absent) {
      if (round == 0 || !store.get(gone_after(info_key(round - 1, other)))) continue;
      throw RankFailure(concat("init failed: rank ", other, " died or exited"), {members[other]});
    }
    if (gave_up) break;
    if (lost) throw RankFailure("rank 0 died or left during init", {members[0]});
  } while (waiter.pause());

  if (rank == 0) store.set(kGaveUp, "1");
  std::vector<int> ids;
  ids.reserve(absent.size());
  for (const int other : absent) ids.push_back(members[other]);
  throw Timeout(concat("init timed out after ", waiter.timeout().count(), " s waiting for ",
                       name_ranks(absent)),
                ids);
}

}  // namespace closeranks::internal
