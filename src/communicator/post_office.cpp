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
constexpr std::chrono::seconds kWaitBeforeLinkingAll{1};

Envelope envelope_for(Kind kind, const Transfer& transfer, std::uint64_t id) {
  return {kind, ItemType::of(transfer.array), transfer.array.count(), transfer.tag, id};
}

bool matches(const Transfer& receive, int source, const Envelope& envelope) {
  return receive.tag == envelope.tag && (receive.peer == source || receive.peer == any_source);
}

std::exception_ptr mismatch(int source, const Envelope& sent, int target,
                            const Envelope& expected) {
  return std::make_exception_ptr(
      Mismatch(concat("send and recv with tag ", sent.tag, " disagree on ",
                      sent.count == expected.count ? "dtype" : "count", ": rank ", source, " sent ",
                      sent.count, " of ", sent.type.text(), ", but rank ", target, " expected ",
                      expected.count, " of ", expected.type.text())));
}

std::list<Transfer*>::iterator find_id(std::list<Transfer*>& transfers, std::uint64_t id) {
  return std::ranges::find(transfers, id, &Transfer::id);
}

}  // namespace

bool PostOffice::open_for(Transfer& transfer, CallRecord::Kind kind) {
  admit(transfer, CallRecord::of_transfer(kind, transfer.array, transfer.peer, transfer.tag));
  health_.refresh();
  if (!closed_ && !health_.broken()) return true;
  finish(transfer, closed_ ? closed_error() : health_.error());
  return false;
}

void PostOffice::send(Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  if (!open_for(transfer, CallRecord::Kind::send)) return;
  const int peer = transfer.peer;
  peers_[peer].unannounced.push_back(&transfer);
  if (!health_.gone(peer)) {
    write_frames(peer);
    follow_link(peer);
    return;
  }
  health_.report_gone({peer}, "send");
  fail_all_locked();
}

void PostOffice::receive(Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  if (!open_for(transfer, CallRecord::Kind::recv)) return;
  if (transfer.peer != any_source) routes_.connect(transfer.peer);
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
    bool moved = routes_.remote(peer) && listening_to(peer) && routes_.channel(peer).poll();
    moved |= read_frames(peer);
    moved |= write_frames(peer);
    moved |= follow_link(peer);
    peers_[peer].moved |= moved;
    advanced |= moved;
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

/// Finishes the transfers that the link has finished.
bool PostOffice::follow_link(int peer) {
  if (!routes_.remote(peer)) return false;
  Correspondent& with = peers_[peer];
  std::list<Transfer*> finished;
  if (!with.leaving.empty() && routes_.channel(peer).delivered()) finished.swap(with.leaving);
  while (!with.receiving.empty() &&
         routes_.channel(peer).status().received >= with.receiving.front()->position) {
    finished.splice(finished.end(), with.receiving, with.receiving.begin());
  }
  for (Transfer* transfer : finished) finish(*transfer);
  return !finished.empty();
}

void PostOffice::hand_off(int peer, Transfer& send) {
  routes_.remote(peer) ? peers_[peer].leaving.push_back(&send) : finish(send);
}

bool PostOffice::write_frame(int peer, const Envelope& envelope, const Transfer* body,
                             std::size_t bytes) {
  std::byte* frame = routes_.reserve(peer, sizeof envelope + bytes);
  if (frame == nullptr) return false;
  std::memcpy(frame, &envelope, sizeof envelope);
  if (body != nullptr) body->region.read(body->moved, bytes, frame + sizeof envelope);
  routes_.commit(peer);
  return true;
}

bool PostOffice::write_frames(int peer) {
  Correspondent& with = peers_[peer];
  const std::size_t room = routes_.largest_frame(peer) - sizeof(Envelope);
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
      whole ? hand_off(peer, send) : with.offered.push_back(&send);
    } else if (!with.sending.empty()) {
      Transfer& send = *with.sending.front();
      const std::size_t bytes = send.region.clip(send.moved, room);
      if (!write_frame(peer, envelope_for(Kind::data, send, send.id), &send, bytes)) {
        return written > 0;
      }
      send.moved += bytes;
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
    const auto frame = listening_to(peer) ? routes_.peek(peer) : std::span<const std::byte>();
    if (frame.empty()) return read > 0;
    Envelope envelope{};
    const ByteSpan body = frame.subspan(std::min(frame.size(), sizeof envelope));
    std::memcpy(&envelope, frame.data(), frame.size() - body.size());
    if (!envelope.describes(body) || frame.size() < sizeof envelope) {
      health_.report_own(concat("got a malformed message from rank ", peer));
    } else if (envelope.kind == Kind::whole || envelope.kind == Kind::offer) {
      take_message(peer, envelope, body);
    } else if (envelope.kind == Kind::data) {
      take_data(peer, envelope, body);
    } else {
      take_answer(peer, envelope);
    }
    routes_.pop(peer);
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
  const bool fits = envelope.type == answer.type && envelope.count == answer.count;
  if (!fits) answer.kind = Kind::refuse;
  if (envelope.kind == Kind::offer) peers_[source].answers.push_back(answer);

  if (!fits) {
    write_frames(source);  // The caller may exit once it has the error.
    finish(receive, mismatch(source, envelope, rank_, answer));
  } else if (envelope.kind == Kind::offer) {
    peers_[source].receiving.push_back(&receive);
    if (routes_.remote(source)) receive.position = routes_.channel(source).expect(receive.region);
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
  if (envelope.kind == Kind::accept && routes_.remote(peer)) {
    routes_.channel(peer).send(send.region);
    with.leaving.push_back(&send);
  } else if (envelope.kind == Kind::accept) {
    with.sending.push_back(&send);
  } else {
    finish(send, mismatch(rank_, envelope_for(Kind::offer, send, send.id), peer, envelope));
  }
}

void PostOffice::take_data(int source, const Envelope& envelope, std::span<const std::byte> body) {
  std::list<Transfer*>& receiving = peers_[source].receiving;
  const auto found = find_id(receiving, envelope.id);
  if (found == receiving.end() || routes_.remote(source)) return;
  Transfer& receive = **found;
  receive.region.write(receive.moved, body.size(), body.data());
  receive.moved += body.size();
  if (receive.moved < receive.region.bytes()) return;
  receiving.erase(found);
  finish(receive);
}

template <class Visit>
void PostOffice::for_each_list(Visit&& visit) {
  visit(unmatched_, "recv");
  for (Correspondent& with : peers_) {
    visit(with.receiving, "recv");
    for (auto* sends : {&with.unannounced, &with.offered, &with.sending, &with.leaving})
      visit(*sends, "send");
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
  // Bad news is read before the mail, so whatever a rank sent before it left is delivered.
  health_.refresh();
  const std::vector<int> gone = health_.all_gone();
  bool failed = health_.broken();
  if (advance_locked()) return now;

  // A transfer that is queued behind one that moves has not stalled.
  for (Correspondent& with : peers_) {
    if (!std::exchange(with.moved, false)) continue;
    for (const auto* transfers :
         {&with.unannounced, &with.offered, &with.sending, &with.leaving, &with.receiving}) {
      for (Transfer* transfer : *transfers)
        transfer->stalled_since = transfer->still_since = kNever;
    }
  }
  TimePoint next = kNever;
  for_each_list([&](const std::list<Transfer*>& transfers, const char* name) {
    for (Transfer* transfer : transfers) {
      if (failed) return;
      const std::optional<TimePoint> deadline = check(*transfer, name, gone, now);
      failed = !deadline;
      next = std::min(next, deadline.value_or(now));
    }
  });
  if (failed) fail_all_locked();
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peers_[peer].leaving.empty() || !routes_.channel(peer).draining()) continue;
    next = std::min(next, now + std::chrono::milliseconds(1));
  }
  return next;
}

/// Returns the transfer's deadline, or nothing after reporting that it cannot finish.
std::optional<TimePoint> PostOffice::check(Transfer& transfer, const char* name,
                                           const std::vector<int>& gone, TimePoint now) {
  const std::vector<int> awaited = awaited_by(transfer);
  if (std::ranges::includes(gone, awaited)) {
    health_.report_gone(awaited, name);
    return std::nullopt;
  }
  transfer.still_since = std::min(transfer.still_since, now);
  // A receive may be posted long before its message, so only waiting counts as time.
  if (!transfer.awaited.load() && !closed_) return kNever;
  transfer.stalled_since = std::min(transfer.stalled_since, now);
  // Only a link shows that a remote rank has gone, but one to every rank is a last resort.
  if (now > transfer.stalled_since + kWaitBeforeLinkingAll) {
    for (const int rank : awaited) routes_.connect(rank);
  }
  const TimePoint deadline = after(transfer.stalled_since, health_.timeout());
  if (now < deadline) return deadline;
  health_.report_timeout(awaited, name, health_.timeout());
  return std::nullopt;
}

void PostOffice::arm(Sleepers kind) {
  const std::lock_guard lock(mutex_);
  routes_.arm_rings(kind);
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (routes_.remote(peer) && listening_to(peer)) routes_.channel(peer).arm(kind);
  }
}

std::vector<int> PostOffice::awaited_ranks(const Request& request) {
  const std::lock_guard lock(mutex_);
  return awaited_by(static_cast<const Transfer&>(request));
}

Snapshot PostOffice::snapshot() {
  const std::lock_guard lock(mutex_);
  std::vector<PendingCall> pending;
  for_each_list([&](const std::list<Transfer*>& transfers, const char* /*name*/) {
    for (const Transfer* transfer : transfers) {
      const bool background = transfer->entry.background;
      pending.push_back({transfer->entry.record, background, transfer->still_since,
                         awaited_by(*transfer), !background || transfer->awaited.load()});
    }
  });
  // A wait with a limit of its own does not say which transfer it is for.
  if (driven() && std::ranges::none_of(pending, &PendingCall::holds_up)) {
    for (PendingCall& call : pending) call.holds_up = true;
  }
  return {log().last_calls(), std::move(pending)};
}

void PostOffice::fail_all() {
  const std::lock_guard lock(mutex_);
  fail_all_locked();
}

void PostOffice::fail_all_locked() {
  routes_.abandon();
  for_each_list([this](std::list<Transfer*>& transfers, const char* /*name*/) {
    for (Transfer* transfer : std::exchange(transfers, {})) finish(*transfer, health_.error());
  });
}

}  // namespace closeranks::internal
