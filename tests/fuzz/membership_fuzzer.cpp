// Feeds a membership protocol arbitrary bytes, and well-formed messages that no honest peer would
// send, between arbitrary calls from its owner.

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

class MembershipFuzzer {
 public:
  explicit MembershipFuzzer(Script& script)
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
    FailureDetector& detector = protocol_.detector();
    const GroupId group = {0, static_cast<std::uint64_t>(script_.below(4) / 3)};
    switch (script_.below(16)) {
      case 0:
        return open(group);
      case 1:
        opened_.insert(group);
        return protocol_.close(group);
      case 2:
        return protocol_.start_agreement(group, "cause");
      case 3:
        return protocol_.seal(group, script_.get());
      case 4:
        return protocol_.seal(group, std::nullopt);
      case 5:
        return protocol_.ask_to_shrink(group, draw_ranks(size_));
      case 6:
        if (script_.flip()) return detector.learn_of_last_message(draw_peer(), now_);
        return detector.learn_of_death(draw_peer(), now_);
      case 7:
        return detector.lose_touch(draw_peer());
      case 8:
        now_ += script_.get() * kTick;
        return;
      case 9:
        return receive(script_.take(script_.get()));
      default:
        return receive(draw_message(group).encode());
    }
  }

  void open(GroupId group) {
    if (!opened_.insert(group).second) return;
    Participants participants{std::vector<ProcessId>(size_), std::vector<int>(size_), rank_};
    std::iota(participants.processes.begin(), participants.processes.end(), 0);
    std::iota(participants.ids.rbegin(), participants.ids.rend(), 0);
    protocol_.open(group, std::move(participants), script_.flip());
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

  ControlMessage draw_message(GroupId group) {
    if (script_.below(8) == 7) {
      return {static_cast<ControlMessage::Kind>(script_.below(2)), TimePoint(script_.get() * kTick),
              script_.get() * kTick};
    }
    ControlMessage message{
        ControlMessage::Kind::agreement, {}, {}, group, static_cast<Round>(script_.below(2))};
    AgreementMessage& body = message.body;
    const int size = script_.below(16) == 15 ? script_.below(8) : size_;
    body.kind = static_cast<AgreementMessage::Kind>(script_.below(8));
    body.view.resize(size);
    for (const int rank : draw_ranks(size)) body.view[rank] = MemberStatus(script_.below(4));
    if (script_.flip()) body.outcome = {draw_ranks(size), script_.get()};
    body.ranks = draw_ranks(size);
    body.report = {script_.flip(), script_.flip(), script_.get(), draw_ranks(size)};
    body.may_vote = script_.flip();
    return message;
  }

  void receive(ByteSpan bytes) {
    const ProcessId sender = draw_peer();
    try {
      protocol_.receive(sender, bytes, now_);
    } catch (const Error&) {
      return;
    }
    const Bytes canonical = ControlMessage::decode(bytes).encode();
    require(ControlMessage::decode(canonical).encode() == canonical);
  }

  /// Whatever it was told, what it passes on must be safe to index with.
  void advance() {
    const MembershipProtocol::Progress progress = protocol_.advance(now_);
    for (const auto& [receiver, bytes] : progress.outgoing) {
      const ControlMessage message = ControlMessage::decode(bytes);
      require(receiver != static_cast<ProcessId>(rank_));
      require(message.kind != ControlMessage::Kind::agreement || message.fits(size_));
    }
    for (const auto& [group, recovery] : progress.news) {
      for (const std::optional<Outcome>& outcome : {recovery.decision, recovery.successor}) {
        const AgreementMessage body{AgreementMessage::Kind::decide, {}, outcome, recovery.awaited};
        require(
            ControlMessage{ControlMessage::Kind::agreement, {}, {}, group, {}, body}.fits(size_));
        require(!outcome || recovery.evicted ||
                std::ranges::binary_search(outcome->members, rank_));
      }
    }
  }

  Script& script_;
  int size_;
  int rank_;
  MembershipProtocol protocol_{100 * kTick};
  TimePoint now_{kTick};
  std::set<GroupId> opened_;
};

}  // namespace
}  // namespace closeranks::internal

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  closeranks::internal::Script script(std::as_bytes(std::span(data, size)));
  closeranks::internal::MembershipFuzzer(script).run();
  return 0;
}
