#include "rendezvous/store/store_all_gather.hpp"

#include <numeric>

#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

// Rank 0 may take the store with it, so it first tells the others that time has run out.
const char* const kGaveUp = "gave-up";

std::string card_key(int round, int rank) { return concat("card/", round, "/", rank); }

}  // namespace

std::vector<std::string> call_the_roll(Store& store, int round, int rank,
                                       const std::vector<int>& members, const std::string& card,
                                       const Patience& patience) {
  store.set(card_key(round, rank), card);
  std::vector<std::string> cards(members.size());
  std::vector<int> absent(members.size());
  std::iota(absent.begin(), absent.end(), 0);
  do {
    const bool lost = store.lost();
    const bool gave_up = store.get(kGaveUp).has_value();
    std::erase_if(absent, [&](int other) {
      if (auto found = store.get(card_key(round, other))) cards[other] = std::move(*found);
      return !cards[other].empty();
    });
    if (!cards[rank].empty() && cards[rank] != card) {
      throw Error(concat("init: two processes claim to be rank ", rank), {members[rank]});
    }
    if (absent.empty()) return cards;
    for (const int other : absent) {
      if (round == 0 || !store.get(gone_after(card_key(round - 1, other)))) continue;
      throw RankFailure(concat("init failed: rank ", other, " died or exited"), {members[other]});
    }
    if (gave_up) break;
    if (lost) throw RankFailure("rank 0 died or left during init", {members[0]});
  } while (patience.pause());

  if (rank == 0) store.set(kGaveUp, "1");
  std::vector<int> ids;
  ids.reserve(absent.size());
  for (const int other : absent) ids.push_back(members[other]);
  throw Timeout(concat("init timed out after ", patience.timeout().count(), " s waiting for ",
                       name_ranks(absent)),
                ids);
}

}  // namespace closeranks::internal
