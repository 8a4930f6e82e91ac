#pragma once

#include <list>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "communicator/activity.hpp"
#include "communicator/correspondent.hpp"
#include "communicator/health.hpp"
#include "communicator/mail_routes.hpp"

namespace closeranks::internal {

/// A communicator's sends and receives: matches them by source and tag, and moves their bytes.
class PostOffice final : public Activity {
 public:
  PostOffice(const Roster& roster, const Topology& topology, Segment& segment, Health& health)
      : Activity(Endpoint::get().doorbell(), roster.id),
        routes_(roster, topology, segment.rings),
        health_(health),
        rank_(roster.rank),
        peers_(roster.size()) {}

  void send(Transfer& transfer);
  void receive(Transfer& transfer);
  /// Refuses further requests and cancels the receives that no message has matched. From now on a
  /// send times out whether or not anybody waits for it.
  void close();

  bool advance() override;
  TimePoint supervise(TimePoint now) override;
  void arm(Sleepers kind) override;
  std::vector<int> awaited_ranks(const Request& request) override;
  Snapshot snapshot() override;
  void fail_all() override;

 private:
  bool open_for(Transfer& transfer, CallRecord::Kind kind);
  bool advance_locked();
  bool listening_to(int peer) const;

  bool follow_link(int peer);
  void hand_off(int peer, Transfer& send);
  bool write_frames(int peer);
  bool write_frame(int peer, const Envelope& envelope, const Transfer* body = nullptr,
                   std::size_t bytes = 0);
  bool read_frames(int peer);
  void take_message(int source, const Envelope& envelope, std::span<const std::byte> body);
  void deliver(Transfer& receive, int source, const Envelope& envelope,
               std::span<const std::byte> body);
  void take_answer(int peer, const Envelope& envelope);
  void take_data(int source, const Envelope& envelope, std::span<const std::byte> body);

  template <class Visit>
  void for_each_list(Visit&& visit);
  std::vector<int> awaited_by(const Transfer& transfer) const;
  std::optional<TimePoint> check(Transfer& transfer, const char* name, const std::vector<int>& gone,
                                 TimePoint now);
  void fail_all_locked();

  MailRoutes routes_;
  Health& health_;
  int rank_;
  std::mutex mutex_;
  std::vector<Correspondent> peers_;
  std::list<Transfer*> unmatched_;  ///< Receives, in order.
  std::list<EarlyMessage> early_;
  int first_served_ = 0;
  bool closed_ = false;
};

}  // namespace closeranks::internal
