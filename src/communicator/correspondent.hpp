#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <vector>

#include "base/dtype.hpp"
#include "base/region.hpp"
#include "communicator/activity.hpp"

namespace closeranks::internal {

/// A send or a receive in flight.
struct Transfer : Request {
  Transfer(Array array, int peer, std::int64_t tag)
      : array(std::move(array)), region(this->array), peer(peer), tag(tag) {}

  Array array;
  Region region;
  int peer;
  std::int64_t tag;
  std::uint64_t id = 0;        ///< The sender's number for a large message.
  std::uint64_t position = 0;  ///< Where a remote receive ends in its channel.
  std::size_t moved = 0;       ///< Bytes so far.
  TimePoint stalled_since = kNever;
  TimePoint still_since = kNever;  ///< The same, even while nobody waits for it.
};

/// The head of each frame. A small message is a single `whole` frame. A large one starts with an
/// `offer`; once a receive matches it, the answer is `accept`, and the bytes follow: in `data`
/// frames on one host, as bulk between hosts. So a large message is never buffered.
struct Envelope {
  enum class Kind : std::uint8_t { whole, offer, accept, refuse, data };

  bool describes(std::span<const std::byte> body) const {
    std::uint64_t bytes = 0;
    if (type.dtype > DType::opaque || __builtin_mul_overflow(count, type.size, &bytes))
      return false;
    return kind == Kind::whole ? body.size() == bytes
                               : kind == Kind::data || (kind < Kind::data && body.empty());
  }

  Kind kind;
  ItemType type;
  std::uint64_t count;
  std::int64_t tag;
  std::uint64_t id;
};

/// A message that no receive has asked for yet.
struct EarlyMessage {
  int source;
  Envelope envelope;
  std::vector<std::byte> body;
};

/// The transfers in flight with one peer.
struct Correspondent {
  std::list<Transfer*> unannounced;  ///< Sends, in order.
  std::list<Transfer*> offered;
  std::list<Transfer*> sending;
  std::list<Transfer*> leaving;  ///< Sends that a link has taken and not yet delivered.
  std::list<Transfer*> receiving;
  std::list<Envelope> answers;
  std::uint64_t offers_made = 0;
  bool moved = false;  ///< Since the last look at the deadlines.

  bool busy() const {
    return !(unannounced.empty() && offered.empty() && sending.empty() && leaving.empty() &&
             receiving.empty() && answers.empty());
  }
};

}  // namespace closeranks::internal
