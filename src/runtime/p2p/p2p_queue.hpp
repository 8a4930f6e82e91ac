#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "control/error_state.hpp"
#include "platform/sizing.hpp"
#include "runtime/p2p/p2p_transport.hpp"
#include "runtime/p2p/protocol.hpp"
#include "runtime/p2p/tag_matcher.hpp"
#include "runtime/progress_queue.hpp"

namespace closeranks::internal {

/// A communicator's sends and receives: matches them by source and tag, and moves their bytes.
class P2pQueue final : public ProgressQueue {
 public:
  P2pQueue(const Group& group, const Topology& topology, Segment& segment, ErrorState& error_state,
           const Sizing& sizing)
      : ProgressQueue(Endpoint::get().doorbell(), group.id),
        transport_(group, topology, segment.rings),
        error_state_(error_state),
        rank_(group.rank),
        oversubscribed_(sizing.oversubscribed),
        peers_(group.size()),
        matcher_(group.size()) {}

  void send(Transfer& transfer);
  void receive(Transfer& transfer);
  /// Refuses further requests, and cancels the receives and the peers' sends that are unmatched.
  /// From now on a send times out whether or not anybody waits for it.
  void close();

  bool advance() override;
  Outlook outlook() override;
  TimePoint supervise(TimePoint now, Request* awaited) override;
  void time_in_background(Request& request) override;
  void arm(Sleepers kind) override;
  void disarm_progress_thread() override { transport_.disarm_rings(kProgressThread); }
  std::vector<int> awaited_ranks(const Request& request) override;
  Snapshot snapshot() override;
  void fail_all() override;
  void report_failure(const std::exception& error) override;

 private:
  bool open_for(Transfer& transfer, CallRecord::Kind kind);
  void end(Transfer& transfer, std::exception_ptr error = nullptr);
  bool advance_locked();
  bool listening_to(int peer) const;

  void look_for_credit(int peer);
  bool follow_link(int peer);
  void hand_off(int peer, Transfer& send);
  bool write_frames(int peer);
  bool write_frame(int peer, const Envelope& envelope, const Transfer* body = nullptr,
                   std::size_t bytes = 0);
  bool read_frames(int peer);
  void take_message(int source, const Envelope& envelope, std::span<const std::byte> body);
  void discard(int source, const Envelope& envelope);
  void deliver(Transfer& receive, int source, const Envelope& envelope,
               std::span<const std::byte> body);
  void take_answer(int peer, const Envelope& envelope);
  void take_data(int source, const Envelope& envelope, std::span<const std::byte> body);

  std::vector<int> awaited_by(int peer) const;
  TimePoint still_since(const Transfer& transfer) const;
  bool report_if_needed(const std::vector<int>& gone);
  std::optional<TimePoint> check_deadline(Transfer& transfer, TimePoint now);
  void fail_all_locked();

  P2pTransport transport_;
  ErrorState& error_state_;
  int rank_;
  bool oversubscribed_;
  std::mutex mutex_;
  std::vector<PeerQueues> peers_;
  TagMatcher matcher_;
  std::list<Transfer*> pending_;  ///< All, oldest first.
  std::list<Transfer*> timed_;    ///< In the background. Only the first one's clock runs.
  int first_served_ = 0;
  bool closed_ = false;
};

}  // namespace closeranks::internal
