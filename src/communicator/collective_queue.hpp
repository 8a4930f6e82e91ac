#pragma once

#include <mutex>
#include <vector>

#include "collectives/exchange.hpp"
#include "collectives/shortcut.hpp"
#include "communicator/activity.hpp"
#include "communicator/health.hpp"

namespace closeranks::internal {

struct CollectiveRequest : Request {
  explicit CollectiveRequest(Call&& call) : signed_call{std::move(call)} {}

  SignedCall signed_call;
  TimePoint deadline = kNever;   ///< Set if the call has a timeout of its own.
  bool continues_batch = false;  ///< If so, a Mismatch in the request before is its own too.
  CollectiveRequest* next = nullptr;
};

/// Runs a communicator's collectives in the order in which they were called.
class CollectiveQueue final : public Activity {
 public:
  CollectiveQueue(const Roster& roster, const Topology& topology, Segment& segment, Health& health,
                  Isa isa);

  /// Queues the request and those chained to it, and starts it if it is first.
  void submit(CollectiveRequest& request, std::unique_lock<std::mutex> turn = {});
  /// True if the call is done. If not, it must be submitted with `turn`, which keeps its place.
  bool try_shortcut(const Array& input, const Array& output, Reduction reduction,
                    std::unique_lock<std::mutex>& turn);
  /// Refuses further requests.
  void close();

  bool advance() override;
  TimePoint supervise(TimePoint now) override;
  void arm(Sleepers kind) override;
  std::vector<int> awaited_ranks(const Request& request) override;
  void fail_all() override;

 private:
  bool advance_locked();
  bool run_first();
  std::vector<int> still_needed(std::vector<int> gone) const;
  TimePoint check_deadlines(TimePoint now);
  void finish_first(std::exception_ptr error = nullptr);
  void fail_all_locked();

  Notices& notices_;
  Health& health_;
  std::mutex mutex_;
  Courier courier_;
  Exchange exchange_;
  Shortcut shortcut_;
  CollectiveRequest* first_ = nullptr;
  CollectiveRequest* last_ = nullptr;
  TimePoint stalled_since_ = kNever;
  std::uint64_t traffic_seen_ = 0;
  bool retaking_ = false;
  bool closed_ = false;
};

}  // namespace closeranks::internal
