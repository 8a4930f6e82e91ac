#include "communicator/post_office.hpp"

#include <algorithm>
#include <cstring>

#include "base/dtype.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

using Kind = Envelope::Kind;

constexpr std::size_t kLargestWholeMessage = 16 << 10;
// Bounds the time for which one call to advance() holds the lock.
constexpr int kFramesPerTurn = 4;

Envelope envelope_for(Kind kind, const Transfer& transfer, std::uint64_t id) {
  const Array& array = transfer.array;
  return {kind,          array.dtype(), static_cast<std::uint32_t>(array.item_size()),
          array.count(), transfer.tag,  id};
}

bool matches(const Transfer& receive, int source, const Envelope& envelope) {
  return receive.tag == envelope.tag && (receive.peer == source || receive.peer == any_source);
}

bool same_contents(const Envelope& left, const Envelope& right) {
  return left.dtype == right.dtype && left.item_size == right.item_size &&
         left.count == right.count;
}

std::exception_ptr mismatch(int source, const Envelope& sent, int target,
                            const Envelope& expected) {
  return std::make_exception_ptr(Mismatch(concat(
      "send and recv with tag ", sent.tag, " disagree on ",
      sent.count == expected.count ? "dtype" : "count", ": rank ", source, " sent ", sent.count,
      " of ", dtype_text(sent.dtype, sent.item_size), ", but rank ", target, " expected ",
      expected.count, " of ", dtype_text(expected.dtype, expected.item_size))));
}

std::list<Transfer*>::iterator find_id(std::list<Transfer*>& transfers, std::uint64_t id) {
  return std::ranges::find(transfers, id, &Transfer::id);
}

}  // namespace

bool PostOffice::open_for(Transfer& transfer) {
  admit(transfer);
  if (!closed_ && !health_.broken()) return true;
  finish(transfer, closed_ ? closed_error() : health_.error());
  return false;
}

void PostOffice::send(Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  if (!open_for(transfer)) return;
  const int peer = transfer.peer;
  peers_[peer].unannounced.push_back(&transfer);
  if (!health_.gone(peer)) {
    write_frames(peer);
    return;
  }
  health_.report_gone({peer}, "send");
  fail_all_locked();
}

void PostOffice::receive(Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  if (!open_for(transfer)) return;
  const auto early = std::ranges::find_if(early_, [&](const EarlyMessage& message) {
    return matches(transfer, message.source, message.envelope);
  });
  if (early == early_.end()) {
    unmatched_.push_back(&transfer);
  } else {
    deliver(transfer, early->source, early->envelope, early->body);
    early_.erase(early);
  }
  advance_locked();
}

void PostOffice::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  for (Transfer* receive : std::exchange(unmatched_, {})) finish(*receive, closed_error());
}

bool PostOffice::advance() {
  const std::lock_guard lock(mutex_);
  return advance_locked();
}

bool PostOffice::advance_locked() {
  const auto size = static_cast<int>(peers_.size());
  bool advanced = false;
  for (int turn = 0; turn < size; ++turn) {
    const int peer = (first_served_ + turn) % size;
    advanced |= read_frames(peer);
    advanced |= write_frames(peer);
  }
  // Otherwise a talkative low rank would win every receive from any source.
  if (advanced) first_served_ = (first_served_ + 1) % size;
  return advanced;
}

// Frames that nobody needs yet stay in the ring, which saves a copy and holds back the sender.
bool PostOffice::listening_to(int peer) const {
  return peers_[peer].busy() || std::ranges::any_of(unmatched_, [&](const Transfer* receive) {
           return receive->peer == peer || receive->peer == any_source;
         });
}

bool PostOffice::write_frame(int peer, const Envelope& envelope, const Transfer* body,
                             std::size_t bytes) {
  std::byte* frame = rings_.reserve(peer, sizeof envelope + bytes);
  if (frame == nullptr) return false;
  std::memcpy(frame, &envelope, sizeof envelope);
  if (body != nullptr) body->region.read(body->moved, bytes, frame + sizeof envelope);
  rings_.commit(peer);
  return true;
}

bool PostOffice::write_frames(int peer) {
  Correspondent& with = peers_[peer];
  const std::size_t room = rings_.largest_frame() - sizeof(Envelope);
  for (int written = 0; written < kFramesPerTurn; ++written) {
    if (!with.answers.empty()) {
      if (!write_frame(peer, with.answers.front())) return written > 0;
      with.answers.pop_front();
    } else if (!with.unannounced.empty()) {
      Transfer& send = *with.unannounced.front();
      const bool whole = send.region.bytes() <= std::min(room, kLargestWholeMessage);
      send.id = ++with.offers_made;
      if (!write_frame(peer, envelope_for(whole ? Kind::whole : Kind::offer, send, send.id), &send,
                       whole ? send.region.bytes() : 0)) {
        return written > 0;
      }
      with.unannounced.pop_front();
      whole ? finish(send) : with.offered.push_back(&send);
    } else if (!with.sending.empty()) {
      Transfer& send = *with.sending.front();
      const std::size_t bytes = send.region.clip(send.moved, room);
      if (!write_frame(peer, envelope_for(Kind::data, send, send.id), &send, bytes)) {
        return written > 0;
      }
      send.moved += bytes;
      send.stalled_since = kNever;
      if (send.moved < send.region.bytes()) continue;
      with.sending.pop_front();
      finish(send);
    } else {
      return written > 0;
    }
  }
  return true;
}

bool PostOffice::read_frames(int peer) {
  for (int read = 0; read < kFramesPerTurn; ++read) {
    const auto frame = listening_to(peer) ? rings_.peek(peer) : std::span<const std::byte>();
    if (frame.empty()) return read > 0;
    Envelope envelope{};
    std::memcpy(&envelope, frame.data(), sizeof envelope);
    const auto body = frame.subspan(sizeof envelope);
    if (envelope.kind == Kind::whole || envelope.kind == Kind::offer) {
      take_message(peer, envelope, body);
    } else if (envelope.kind == Kind::data) {
      take_data(peer, envelope, body);
    } else {
      take_answer(peer, envelope);
    }
    rings_.pop(peer);
  }
  return true;
}

void PostOffice::take_message(int source, const Envelope& envelope,
                              std::span<const std::byte> body) {
  const auto match = std::ranges::find_if(
      unmatched_, [&](const Transfer* receive) { return matches(*receive, source, envelope); });
  if (match == unmatched_.end()) {
    early_.push_back({source, envelope, {body.begin(), body.end()}});
    return;
  }
  Transfer& receive = **match;
  unmatched_.erase(match);
  deliver(receive, source, envelope, body);
}

void PostOffice::deliver(Transfer& receive, int source, const Envelope& envelope,
                         std::span<const std::byte> body) {
  receive.source = receive.peer = source;
  receive.id = envelope.id;
  Envelope answer = envelope_for(Kind::accept, receive, envelope.id);
  const bool fits = same_contents(envelope, answer);
  if (!fits) answer.kind = Kind::refuse;
  if (envelope.kind == Kind::offer) peers_[source].answers.push_back(answer);

  if (!fits) {
    write_frames(source);  // The caller may exit once it has the error.
    finish(receive, mismatch(source, envelope, rank_, answer));
  } else if (envelope.kind == Kind::offer) {
    peers_[source].receiving.push_back(&receive);
  } else {
    receive.region.write(0, body.size(), body.data());
    finish(receive);
  }
}

void PostOffice::take_answer(int peer, const Envelope& envelope) {
  Correspondent& with = peers_[peer];
  const auto found = find_id(with.offered, envelope.id);
  if (found == with.offered.end()) return;
  Transfer& send = **found;
  with.offered.erase(found);
  if (envelope.kind == Kind::accept) {
    with.sending.push_back(&send);
  } else {
    finish(send, mismatch(rank_, envelope_for(Kind::offer, send, send.id), peer, envelope));
  }
}

void PostOffice::take_data(int source, const Envelope& envelope, std::span<const std::byte> body) {
  std::list<Transfer*>& receiving = peers_[source].receiving;
  const auto found = find_id(receiving, envelope.id);
  if (found == receiving.end()) return;
  Transfer& receive = **found;
  receive.region.write(receive.moved, body.size(), body.data());
  receive.moved += body.size();
  receive.stalled_since = kNever;
  if (receive.moved < receive.region.bytes()) return;
  receiving.erase(found);
  finish(receive);
}

template <class Visit>
void PostOffice::for_each_list(Visit&& visit) {
  visit(unmatched_, "recv");
  for (Correspondent& with : peers_) {
    visit(with.receiving, "recv");
    for (auto* sends : {&with.unannounced, &with.offered, &with.sending}) visit(*sends, "send");
  }
}

std::vector<int> PostOffice::awaited_by(const Transfer& transfer) const {
  if (transfer.peer != any_source) return {transfer.peer};
  std::vector<int> others;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank != rank_ || peers_.size() == 1) others.push_back(rank);
  }
  return others;
}

TimePoint PostOffice::supervise(TimePoint now) {
  const std::lock_guard lock(mutex_);
  if (idle()) return kNever;
  // Bad news is read before the rings, so whatever a rank sent before it left is delivered.
  const std::vector<int> gone = health_.all_gone();
  bool broken = health_.broken();
  if (advance_locked()) return now;

  TimePoint next_deadline = kNever;
  for_each_list([&](const std::list<Transfer*>& transfers, const char* name) {
    for (Transfer* transfer : transfers) {
      if (broken) return;
      std::vector<int> awaited = awaited_by(*transfer);
      const bool hopeless = std::ranges::includes(gone, awaited);
      if (hopeless) health_.report_gone(awaited, name);
      // A receive may be posted long before its message, so only waiting counts as time.
      const bool timed = transfer->awaited.load() || closed_;
      transfer->stalled_since = timed ? std::min(transfer->stalled_since, now) : kNever;
      const TimePoint deadline = timed ? after(transfer->stalled_since, health_.timeout()) : kNever;
      if (now >= deadline) health_.report_timeout(awaited, name, health_.timeout());
      broken = hopeless || now >= deadline;
      next_deadline = std::min(next_deadline, deadline);
    }
  });
  if (broken) fail_all_locked();
  return next_deadline;
}

std::vector<int> PostOffice::awaited_ranks(const Request& request) {
  const std::lock_guard lock(mutex_);
  return awaited_by(static_cast<const Transfer&>(request));
}

void PostOffice::fail_all() {
  const std::lock_guard lock(mutex_);
  fail_all_locked();
}

void PostOffice::fail_all_locked() {
  for_each_list([this](std::list<Transfer*>& transfers, const char* /*name*/) {
    for (Transfer* transfer : std::exchange(transfers, {})) finish(*transfer, health_.error());
  });
}

}  // namespace closeranks::internal
