// Feeds a council arbitrary bytes, and well-formed letters that no honest peer would send, between
// arbitrary calls from its owner.

#include <chrono>
#include <cstdint>
#include <numeric>
#include <optional>
#include <set>
#include <vector>

#include "fuzzing.hpp"
#include "membership/membership_protocol.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::milliseconds kTick{10};

class CouncilFuzzer {
 public:
  explicit CouncilFuzzer(Script& script)
      : script_(script), size_(1 + script.below(5)), rank_(script.below(size_)) {}

  void run() {
    open({0, 0});
    while (!script_.over()) {
      act();
      if (script_.flip()) advance();
    }
    advance();
  }

 private:
  void act() {
    Detector& detector = council_.detector();
    const GroupId group = {0, static_cast<std::uint64_t>(script_.below(4) / 3)};
    switch (script_.below(16)) {
      case 0:
        return open(group);
      case 1:
        opened_.insert(group);
        return council_.close(group);
      case 2:
        return council_.convene(group, "cause");
      case 3:
        return council_.seal(group, script_.get());
      case 4:
        return council_.seal(group, std::nullopt);
      case 5:
        return council_.ask_to_shrink(group, draw_ranks(size_));
      case 6:
        return detector.learn_of_death(draw_peer(), now_);
      case 7:
        return detector.lose_touch(draw_peer());
      case 8:
        now_ += script_.get() * kTick;
        return;
      case 9:
        return receive(script_.take(script_.get()));
      default:
        return receive(draw_letter(group).encode());
    }
  }

  void open(GroupId group) {
    if (!opened_.insert(group).second) return;
    Electorate electorate{std::vector<ProcessId>(size_), std::vector<int>(size_), rank_};
    std::iota(electorate.processes.begin(), electorate.processes.end(), 0);
    std::iota(electorate.ids.rbegin(), electorate.ids.rend(), 0);
    council_.open(group, std::move(electorate), script_.flip());
  }

  /// Any other member, or a stranger.
  ProcessId draw_peer() {
    const int peer = script_.below(size_);
    return peer == rank_ ? size_ : peer;
  }

  std::vector<int> draw_ranks(int limit) {
    const int bits = script_.get();
    std::vector<int> ranks;
    for (int rank = 0; rank < limit; ++rank) {
      if ((bits >> rank & 1) != 0) ranks.push_back(rank);
    }
    return ranks;
  }

  Letter draw_letter(GroupId group) {
    if (script_.below(8) == 7) {
      return {static_cast<Letter::Kind>(script_.below(2)), TimePoint(script_.get() * kTick),
              script_.get() * kTick};
    }
    Letter letter{Letter::Kind::note, {}, {}, group, static_cast<Round>(script_.below(2))};
    Note& note = letter.note;
    const int size = script_.below(16) == 15 ? script_.below(8) : size_;
    note.kind = static_cast<Note::Kind>(script_.below(8));
    note.view.resize(size);
    for (const int rank : draw_ranks(size)) note.view[rank] = Standing(script_.below(4));
    if (script_.flip()) note.outcome = {draw_ranks(size), script_.get()};
    note.ranks = draw_ranks(size);
    note.report = {script_.flip(), script_.flip(), script_.get(), draw_ranks(size)};
    note.may_vote = script_.flip();
    return letter;
  }

  void receive(ByteSpan bytes) {
    const ProcessId sender = draw_peer();
    try {
      council_.receive(sender, bytes, now_);
    } catch (const Error&) {
      return;
    }
    const Bytes canonical = Letter::decode(bytes).encode();
    require(Letter::decode(canonical).encode() == canonical);
  }

  /// Whatever it was told, what it passes on must be safe to index with.
  void advance() {
    const Council::Progress progress = council_.advance(now_);
    for (const auto& [receiver, bytes] : progress.mail) {
      const Letter letter = Letter::decode(bytes);
      require(receiver != static_cast<ProcessId>(rank_));
      require(letter.kind != Letter::Kind::note || letter.fits(size_));
    }
    for (const auto& [group, proceedings] : progress.news) {
      for (const std::optional<Outcome>& outcome : {proceedings.verdict, proceedings.successor}) {
        const Note note{Note::Kind::decide, {}, outcome, proceedings.awaited};
        require(Letter{Letter::Kind::note, {}, {}, group, {}, note}.fits(size_));
        require(!outcome || proceedings.evicted ||
                std::ranges::binary_search(outcome->members, rank_));
      }
    }
  }

  Script& script_;
  int size_;
  int rank_;
  Council council_{100 * kTick};
  TimePoint now_{kTick};
  std::set<GroupId> opened_;
};

}  // namespace
}  // namespace closeranks::internal

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  closeranks::internal::Script script(std::as_bytes(std::span(data, size)));
  closeranks::internal::CouncilFuzzer(script).run();
  return 0;
}
