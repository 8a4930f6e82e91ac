#include <atomic>
#include <numeric>

#include "base/text.hpp"
#include "collectives/validate.hpp"
#include "communicator/forming.hpp"
#include "platform/identity.hpp"
#include "rendezvous/job_store.hpp"

namespace closeranks::internal {
namespace {

std::shared_ptr<Engine> meet(const Identity& identity, Seconds timeout) {
  std::vector<int> members(identity.size);
  std::iota(members.begin(), members.end(), 0);
  JobStore store(identity, timeout);
  return join_through(store, identity.rank, std::move(members), timeout);
}

}  // namespace

std::shared_ptr<Engine> join_job(Seconds timeout) {
  static std::atomic<int> meetings{0};
  Identity identity = identity_from_environment();
  validate_timeout(timeout);
  // Each meeting of a job has a store of its own: under a new name, or on the same port in turn.
  const bool holds_port = identity.place.kind == MeetingPlace::Kind::tcp;
  if (!holds_port) identity.job += concat("/", meetings.load());
  auto engine = meet(identity, timeout);
  // No rank goes on until rank 0 has closed the port, which torch or the next init may want.
  if (holds_port) engine->run({Collective::init}, Mode::blocking);
  if (identity.size > 1) ++meetings;
  return engine;
}

}  // namespace closeranks::internal
