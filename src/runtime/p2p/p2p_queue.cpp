#include "runtime/p2p/p2p_queue.hpp"

#include <algorithm>
#include <cstring>

#include "base/dtype.hpp"
#include "base/memory_reserve.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"

namespace closeranks::internal {
namespace {

using Kind = Envelope::Kind;

constexpr std::size_t kEagerLimit = 16 << 10;
// Each costs the receiver some 150 bytes until a receive matches it.
constexpr std::size_t kMostUnmatchedRendezvous = 1 << 18;
// Bounds the time for which one call to advance() holds the lock.
constexpr int kFramesPerTurn = 4;
constexpr std::chrono::seconds kWaitBeforeLinkingAll{1};

Envelope envelope_for(Kind kind, const Transfer& transfer, std::uint64_t id) {
  return {kind, ItemType::of(transfer.array), transfer.array.count(), transfer.tag, id};
}

std::exception_ptr mismatch(int source, const Envelope& sent, int target,
                            const Envelope& expected) {
  return std::make_exception_ptr(
      Mismatch(concat("send and recv with tag ", sent.tag, " disagree on ",
                      sent.count == expected.count ? "dtype" : "count", ": rank ", source, " sent ",
                      sent.count, " of ", sent.type.text(), ", but rank ", target, " expected ",
                      expected.count, " of ", expected.type.text())));
}

const char* call_name(const Transfer& transfer) {
  return transfer.entry.record.kind == CallRecord::Kind::send ? "send" : "recv";
}

}  // namespace

bool P2pQueue::open_for(Transfer& transfer, CallRecord::Kind kind) {
  transfer.place = pending_.insert(pending_.end(), &transfer);
  admit(transfer, CallRecord::of_transfer(kind, transfer.array, transfer.peer, transfer.tag));
  error_state_.refresh();
  if (!closed_ && !error_state_.broken()) return true;
  end(transfer, closed_ ? closed_error() : error_state_.error());
  return false;
}

void P2pQueue::end(Transfer& transfer, std::exception_ptr error) {
  pending_.erase(transfer.place);
  if (transfer.place_among_timed) timed_.erase(*transfer.place_among_timed);
  finish(transfer, std::move(error));
}

void P2pQueue::send(Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  if (!open_for(transfer, CallRecord::Kind::send)) return;
  const int peer = transfer.peer;
  if (peers_[peer].credit.low()) look_for_credit(peer);
  peers_[peer].unannounced.push_back(&transfer);
  if (!error_state_.gone(peer)) {
    write_frames(peer);
    follow_link(peer);
    return;
  }
  error_state_.report_gone({peer}, "send");
  fail_all_locked();
}

// A rank that only sends has no other reason to read what its peer says.
void P2pQueue::look_for_credit(int peer) {
  if (transport_.remote(peer)) transport_.channel(peer).poll();
  while (read_frames(peer)) {
  }
}

void P2pQueue::receive(Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  if (!open_for(transfer, CallRecord::Kind::recv)) return;
  if (transfer.peer != any_source) transport_.connect(transfer.peer);
  if (const auto message = matcher_.take_message(transfer.peer, transfer.tag)) {
    deliver(transfer, message->source, message->envelope, message->body);
  } else {
    matcher_.post(transfer);
  }
  advance_locked();
}

void P2pQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  matcher_.forget_receives();
  for (auto next = pending_.begin(); next != pending_.end();) {
    if (Transfer& transfer = **next++; transfer.posted) end(transfer, closed_error());
  }
  matcher_.drop_messages(
      [this](const auto& message) { discard(message.source, message.envelope); });
  advance_locked();
}

bool P2pQueue::advance() {
  const std::lock_guard lock(mutex_);
  return advance_locked();
}

bool P2pQueue::advance_locked() {
  const auto size = static_cast<int>(peers_.size());
  bool advanced = false;
  for (int turn = 0; turn < size; ++turn) {
    const int peer = (first_served_ + turn) % size;
    bool moved = transport_.remote(peer) && listening_to(peer) && transport_.channel(peer).poll();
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

ProgressQueue::Outlook P2pQueue::outlook() {
  const std::lock_guard lock(mutex_);
  const int cpu = transport_.process(rank_).publish_cpu();
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peer == rank_ || !listening_to(peer)) continue;
    if (transport_.remote(peer) ? oversubscribed_ : transport_.process(peer).last_ran_on(cpu))
      return {true};
  }
  return {};
}

// Frames that nobody needs yet stay in the ring, which saves a copy and holds back the sender.
bool P2pQueue::listening_to(int peer) const {
  const PeerQueues& with = peers_[peer];
  // Peers that are closing too may be waiting to hear that their sends will not be matched.
  return with.busy() || with.credit.low() || matcher_.posted_for(peer) ||
         matcher_.posted_for(any_source) || (closed_ && !idle());
}

/// Finishes the transfers that the link has finished.
bool P2pQueue::follow_link(int peer) {
  if (!transport_.remote(peer)) return false;
  PeerQueues& with = peers_[peer];
  std::list<Transfer*> finished;
  if (!with.leaving.empty() && transport_.channel(peer).delivered()) finished.swap(with.leaving);
  while (!with.receiving.empty() &&
         transport_.channel(peer).status().received >= with.receiving.front()->position) {
    finished.splice(finished.end(), with.receiving, with.receiving.begin());
  }
  if (!finished.empty()) transport_.channel(peer).send_receipt();
  for (Transfer* transfer : finished) end(*transfer);
  return !finished.empty();
}

void P2pQueue::hand_off(int peer, Transfer& send) {
  transport_.remote(peer) ? peers_[peer].leaving.push_back(&send) : end(send);
}

bool P2pQueue::write_frame(int peer, const Envelope& envelope, const Transfer* body,
                           std::size_t bytes) {
  std::byte* frame = transport_.reserve(peer, sizeof envelope + bytes);
  if (frame == nullptr) return false;
  std::memcpy(frame, &envelope, sizeof envelope);
  if (body != nullptr) body->region.read(body->moved, bytes, frame + sizeof envelope);
  transport_.commit(peer);
  return true;
}

bool P2pQueue::write_frames(int peer) {
  PeerQueues& with = peers_[peer];
  const std::size_t room = transport_.largest_frame(peer) - sizeof(Envelope);
  for (int written = 0; written < kFramesPerTurn; ++written) {
    if (!with.answers.empty()) {
      if (!write_frame(peer, with.answers.front())) return written > 0;
      with.answers.pop_front();
    } else if (!with.unannounced.empty() && with.offered.size() < kMostUnmatchedRendezvous) {
      Transfer& send = *with.unannounced.front();
      const bool eager = send.region.bytes() <= std::min(room, kEagerLimit) &&
                         with.credit.covers(send.region.bytes());
      send.id = ++with.offers_made;
      if (!write_frame(peer,
                       envelope_for(eager ? Kind::eager : Kind::request_to_send, send, send.id),
                       &send, eager ? send.region.bytes() : 0)) {
        return written > 0;
      }
      with.unannounced.pop_front();
      if (eager) {
        with.credit.spend(send.region.bytes());
        hand_off(peer, send);
      } else {
        with.offered[send.id] = &send;
      }
    } else if (!with.sending.empty()) {
      Transfer& send = *with.sending.front();
      const std::size_t bytes = send.region.clip(send.moved, room);
      if (!write_frame(peer, envelope_for(Kind::data, send, send.id), &send, bytes)) {
        return written > 0;
      }
      send.moved += bytes;
      if (send.moved < send.region.bytes()) continue;
      with.sending.pop_front();
      end(send);
    } else {
      return written > 0;
    }
  }
  return true;
}

bool P2pQueue::read_frames(int peer) {
  for (int read = 0; read < kFramesPerTurn; ++read) {
    const auto frame = listening_to(peer) ? transport_.peek(peer) : std::span<const std::byte>();
    if (frame.empty()) return read > 0;
    Envelope envelope{};
    const ByteSpan body = frame.subspan(std::min(frame.size(), sizeof envelope));
    std::memcpy(&envelope, frame.data(), frame.size() - body.size());
    if (!envelope.describes(body) || frame.size() < sizeof envelope) {
      error_state_.report_own(concat("got a malformed message from rank ", peer));
    } else if (envelope.kind == Kind::eager || envelope.kind == Kind::request_to_send) {
      take_message(peer, envelope, body);
    } else if (envelope.kind == Kind::data) {
      take_data(peer, envelope, body);
    } else {
      take_answer(peer, envelope);
    }
    transport_.pop(peer);
  }
  return true;
}

void P2pQueue::take_message(int source, const Envelope& envelope, std::span<const std::byte> body) {
  if (Transfer* receive = matcher_.take_receive(source, envelope.tag)) {
    deliver(*receive, source, envelope, body);
  } else if (closed_) {
    discard(source, envelope);
  } else {
    require_reserve();
    matcher_.keep(source, envelope, body);
  }
}

void P2pQueue::discard(int source, const Envelope& envelope) {
  if (envelope.kind == Kind::request_to_send)
    peers_[source].answers.emplace_back(envelope).kind = Kind::cancel;
}

void P2pQueue::deliver(Transfer& receive, int source, const Envelope& envelope,
                       std::span<const std::byte> body) {
  receive.source = receive.peer = source;
  receive.id = envelope.id;
  Envelope answer = envelope_for(Kind::clear_to_send, receive, envelope.id);
  const bool fits = envelope.type == answer.type && envelope.count == answer.count;
  if (!fits) answer.kind = Kind::refuse;
  PeerQueues& with = peers_[source];
  if (envelope.kind == Kind::request_to_send) {
    with.answers.push_back(answer);
  } else if (with.credit.receive(body.size())) {
    with.answers.push_back(envelope_for(Kind::credit, receive, with.credit.received()));
  }

  if (!fits) {
    write_frames(source);  // The caller may exit once it has the error.
    end(receive, mismatch(source, envelope, rank_, answer));
  } else if (envelope.kind == Kind::request_to_send) {
    with.receiving.push_back(&receive);
    if (transport_.remote(source))
      receive.position = transport_.channel(source).expect(receive.region);
  } else {
    receive.region.write(0, body.size(), body.data());
    end(receive);
  }
}

void P2pQueue::take_answer(int peer, const Envelope& envelope) {
  PeerQueues& with = peers_[peer];
  if (envelope.kind == Kind::credit) return with.credit.regain(envelope.id);
  const auto found = with.offered.extract(envelope.id);
  if (!found) return;
  Transfer& send = *found.mapped();
  if (envelope.kind == Kind::clear_to_send && transport_.remote(peer)) {
    transport_.channel(peer).send(send.region);
    with.leaving.push_back(&send);
  } else if (envelope.kind == Kind::clear_to_send) {
    with.sending.push_back(&send);
  } else if (envelope.kind == Kind::cancel) {
    const std::string message =
        concat("send failed: ", error_state_.name({peer}), " closed the communicator");
    end(send, std::make_exception_ptr(RankFailure(message, error_state_.ids_of({peer}))));
  } else {
    end(send, mismatch(rank_, envelope_for(Kind::request_to_send, send, send.id), peer, envelope));
  }
}

void P2pQueue::take_data(int source, const Envelope& envelope, std::span<const std::byte> body) {
  std::list<Transfer*>& receiving = peers_[source].receiving;
  if (receiving.empty() || receiving.front()->id != envelope.id || transport_.remote(source))
    return;
  Transfer& receive = *receiving.front();
  receive.region.write(receive.moved, body.size(), body.data());
  receive.moved += body.size();
  if (receive.moved < receive.region.bytes()) return;
  receiving.pop_front();
  end(receive);
}

std::vector<int> P2pQueue::awaited_by(int peer) const {
  if (peer != any_source) return {peer};
  std::vector<int> others;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (rank != rank_ || peers_.size() == 1) others.push_back(rank);
  }
  return others;
}

// A transfer that is queued behind one that moves has not stalled.
TimePoint P2pQueue::still_since(const Transfer& transfer) const {
  return transfer.posted ? transfer.still_since
                         : std::max(transfer.still_since, peers_[transfer.peer].moved_at);
}

TimePoint P2pQueue::supervise(TimePoint now, Request* awaited) {
  const std::lock_guard lock(mutex_);
  if (idle()) return kNever;
  // Faults are read before the frames, so whatever a rank sent before it left is delivered.
  error_state_.refresh();
  const std::vector<int> gone = error_state_.all_gone();
  const bool broken = error_state_.broken();
  if (advance_locked()) return now;

  for (PeerQueues& with : peers_) {
    if (std::exchange(with.moved, false)) with.moved_at = now;
  }
  for (auto fresh = pending_.rbegin(); fresh != pending_.rend() && (*fresh)->still_since == kNever;
       ++fresh) {
    (*fresh)->still_since = now;
  }
  // A receive may be posted long before its message, so only waiting counts as time.
  const std::list<Transfer*>& in_background = closed_ ? pending_ : timed_;
  std::optional<TimePoint> next = kNever;
  if (broken || report_if_needed(gone)) next.reset();
  for (Transfer* timed :
       {static_cast<Transfer*>(awaited), in_background.empty() ? nullptr : in_background.front()}) {
    if (!next || timed == nullptr || timed->done.load()) continue;
    const std::optional<TimePoint> due = check_deadline(*timed, now);
    next = due ? std::min(next, due) : due;
  }
  if (!next) {
    fail_all_locked();
    return now;
  }
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peers_[peer].leaving.empty() || !transport_.channel(peer).draining()) continue;
    return std::min(*next, now + std::chrono::milliseconds(1));
  }
  return *next;
}

/// True if a pending transfer cannot finish without the ranks that are gone.
bool P2pQueue::report_if_needed(const std::vector<int>& gone) {
  for (const int rank : gone) {
    const bool receives = matcher_.posted_for(rank) || !peers_[rank].receiving.empty();
    if (!receives && !peers_[rank].has_sends()) continue;
    error_state_.report_gone({rank}, receives ? "recv" : "send");
    return true;
  }
  if (gone.empty() || !matcher_.posted_for(any_source)) return false;
  const std::vector<int> senders = awaited_by(any_source);
  if (!std::ranges::includes(gone, senders)) return false;
  error_state_.report_gone(senders, "recv");
  return true;
}

/// Returns the transfer's deadline, or nothing after reporting a timeout.
std::optional<TimePoint> P2pQueue::check_deadline(Transfer& transfer, TimePoint now) {
  if (transfer.stalled_since == kNever || transfer.stalled_since < still_since(transfer)) {
    transfer.stalled_since = now;
    transfer.deadline = Deadline(error_state_.timeout());
  }
  // Only a link shows that a remote rank has gone, but one to every rank is a last resort.
  if (now > transfer.stalled_since + kWaitBeforeLinkingAll) {
    for (const int rank : awaited_by(transfer.peer)) transport_.connect(rank);
  }
  if (error_state_.out_of_descriptors())
    error_state_.report_unlinked(awaited_by(transfer.peer), call_name(transfer));
  if (const TimePoint due = transfer.deadline.when(); now < due) return due;
  error_state_.report_timeout(awaited_by(transfer.peer), call_name(transfer),
                              error_state_.timeout());
  return std::nullopt;
}

void P2pQueue::time_in_background(Request& request) {
  const std::lock_guard lock(mutex_);
  auto& transfer = static_cast<Transfer&>(request);
  if (transfer.done.load() || transfer.place_among_timed) return;
  transfer.place_among_timed = timed_.insert(timed_.end(), &transfer);
  transfer.awaited = true;
}

void P2pQueue::arm(Sleepers kind) {
  const std::lock_guard lock(mutex_);
  transport_.arm_rings(kind);
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (transport_.remote(peer) && listening_to(peer)) transport_.channel(peer).arm(kind);
  }
}

std::vector<int> P2pQueue::awaited_ranks(const Request& request) {
  const std::lock_guard lock(mutex_);
  return awaited_by(static_cast<const Transfer&>(request).peer);
}

Snapshot P2pQueue::snapshot() {
  const std::lock_guard lock(mutex_);
  std::vector<PendingCall> pending;
  pending.reserve(pending_.size());
  for (const Transfer* transfer : pending_) {
    const bool background = transfer->entry.background;
    pending.push_back({transfer->entry.record, background, still_since(*transfer),
                       awaited_by(transfer->peer), !background || transfer->awaited.load()});
  }
  // A wait with a limit of its own does not say which transfer it is for.
  if (driven() && std::ranges::none_of(pending, &PendingCall::holds_up)) {
    for (PendingCall& call : pending) call.holds_up = true;
  }
  return {log().last_calls(), std::move(pending)};
}

// The fault may have left a frame half taken, so nothing more is read.
void P2pQueue::report_failure(const std::exception& error) {
  error_state_.report_own(concat("failed in a send or recv: ", describe(error)));
  fail_all();
}

void P2pQueue::fail_all() {
  const std::lock_guard lock(mutex_);
  fail_all_locked();
}

void P2pQueue::fail_all_locked() {
  transport_.abandon();
  matcher_.forget_receives();
  matcher_.drop_messages([](const auto& /*message*/) {});
  for (PeerQueues& with : peers_) with = {};
  while (!pending_.empty()) end(*pending_.front(), error_state_.error());
}

}  // namespace closeranks::internal
