#include <atomic>
#include <numeric>

#include "base/patience.hpp"
#include "base/text.hpp"
#include "collectives/validate.hpp"
#include "communicator/forming.hpp"
#include "platform/identity.hpp"
#include "rendezvous/job_store.hpp"

namespace closeranks::internal {
namespace {

/// For a world of one, which has nobody to meet.
class NoStore final : public Store {
 public:
  void set(const std::string& /*key*/, const std::string& /*value*/) override {}
  std::optional<std::string> get(const std::string& /*key*/) override { return std::nullopt; }
};

}  // namespace

std::shared_ptr<Engine> join_job(Seconds timeout) {
  // Each meeting of the same job has a store of its own.
  static std::atomic<int> meetings{0};
  Identity identity = identity_from_environment();
  validate_timeout(timeout);
  if (identity.size == 1) {
    NoStore store;
    return join_through(store, 0, {0}, timeout);
  }
  std::vector<int> members(identity.size);
  std::iota(members.begin(), members.end(), 0);
  const Patience patience(timeout);
  identity.job += concat("/", meetings.load());
  JobStore store(identity, patience);
  auto engine = join_through(store, identity.rank, members, timeout);
  ++meetings;
  return engine;
}

}  // namespace closeranks::internal
