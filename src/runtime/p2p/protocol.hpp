#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>

#include "base/dtype.hpp"
#include "base/region.hpp"
#include "runtime/progress_queue.hpp"

namespace closeranks::internal {

/// A send or a receive in flight.
struct Transfer : Request {
  Transfer(Array array, int peer, std::int64_t tag)
      : array(std::move(array)), region(this->array), peer(peer), tag(tag) {}

  Array array;
  Region region;
  int peer;
  std::int64_t tag;
  std::uint64_t id = 0;                  ///< The sender's number for a rendezvous.
  std::uint64_t position = 0;            ///< Where a remote receive ends in its channel.
  std::size_t moved = 0;                 ///< Bytes so far.
  bool posted = false;                   ///< Whether it is a receive that no message has matched.
  std::list<Transfer*>::iterator place;  ///< Among all pending transfers.
  std::optional<std::list<Transfer*>::iterator> place_among_timed;
  TimePoint still_since = kNever;    ///< When supervise() first saw it.
  TimePoint stalled_since = kNever;  ///< When its deadline began.
  Deadline deadline;
};

/// The head of each frame. An eager message is a single `eager` frame. A rendezvous starts with a
/// `request_to_send`; once a receive matches, the answer is `clear_to_send`, and the bytes follow:
/// in `data` frames on one host, as bulk between hosts. So only eager messages are ever buffered.
struct Envelope {
  enum class Kind : std::uint8_t {
    eager,
    request_to_send,
    clear_to_send,
    refuse,  ///< The matching receive has another dtype or count.
    cancel,  ///< The receiver is closing, so no receive will match.
    credit,  ///< `id` is the cost of all the eager messages that have been received.
    data,
  };

  bool describes(std::span<const std::byte> body) const {
    std::uint64_t bytes = 0;
    if (type.dtype > DType::opaque || __builtin_mul_overflow(count, type.size, &bytes))
      return false;
    return kind == Kind::eager ? body.size() == bytes
                               : kind == Kind::data || (kind < Kind::data && body.empty());
  }

  Kind kind;
  ItemType type;
  std::uint64_t count;
  std::int64_t tag;
  std::uint64_t id;
};

/// Bounds the eager messages that one rank makes another buffer. Past the limit a small send takes
/// the rendezvous protocol, and so waits for its receive.
class EagerCredit {
 public:
  static constexpr std::uint64_t kLimit = 64 << 20;

  // The sender's side.
  bool covers(std::size_t bytes) const { return spent_ + cost(bytes) <= regained_ + kLimit; }
  void spend(std::size_t bytes) { spent_ += cost(bytes); }
  /// Whether the sender should look for a `credit` frame.
  bool low() const { return spent_ > regained_ + kLimit / 2; }
  void regain(std::uint64_t total) { regained_ = total; }

  /// The receiver's side. True if a `credit` frame with received() is due.
  bool receive(std::size_t bytes) {
    constexpr std::uint64_t kStep = kLimit / 16;
    const std::uint64_t before = std::exchange(received_, received_ + cost(bytes));
    return before / kStep != received_ / kStep;
  }
  std::uint64_t received() const { return received_; }

 private:
  /// An empty message takes room too.
  static std::uint64_t cost(std::size_t bytes) { return bytes + 256; }

  std::uint64_t spent_ = 0;
  std::uint64_t regained_ = 0;
  std::uint64_t received_ = 0;
};

/// The transfers in flight with one peer.
struct PeerQueues {
  std::list<Transfer*> unannounced;            ///< Sends, in order.
  std::map<std::uint64_t, Transfer*> offered;  ///< By id.
  std::list<Transfer*> sending;
  std::list<Transfer*> leaving;    ///< Sends that a link has taken and not yet delivered.
  std::list<Transfer*> receiving;  ///< In the order in which their bytes come.
  std::list<Envelope> answers;
  std::uint64_t offers_made = 0;
  EagerCredit credit;
  bool moved = false;  ///< Since moved_at was last set.
  TimePoint moved_at;

  bool has_sends() const {
    return !(unannounced.empty() && offered.empty() && sending.empty() && leaving.empty());
  }
  bool busy() const { return has_sends() || !receiving.empty() || !answers.empty(); }
};

}  // namespace closeranks::internal
