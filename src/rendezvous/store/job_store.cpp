#include "rendezvous/store/job_store.hpp"

#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "rendezvous/store/agent_board.hpp"
#include "rendezvous/store/directory_backend.hpp"
#include "rendezvous/store/kv_store.hpp"
#include "rendezvous/store/socket_store.hpp"

namespace closeranks::internal {
namespace {

const char* const kSize = "job-size";
const char* const kObjection = "objection";

std::unique_ptr<Store> open_store(const Identity& identity, const Waiter& waiter) {
  std::unique_ptr<KvBackend> backend;
  switch (identity.place.kind) {
    case RendezvousAddress::Kind::this_host:
    case RendezvousAddress::Kind::tcp:
      return std::make_unique<SocketStore>(identity, waiter);
    case RendezvousAddress::Kind::agent:
      backend = std::make_unique<AgentBoard>(identity, waiter);
      break;
    case RendezvousAddress::Kind::directory:
      backend = std::make_unique<DirectoryBackend>(identity.place.directory, identity.job);
      break;
  }
  return std::make_unique<KvStore>(std::move(backend), identity, waiter);
}

}  // namespace

JobStore::JobStore(Identity identity, std::chrono::duration<double> timeout)
    : identity_(std::move(identity)), waiter_(timeout) {}

void JobStore::set(const std::string& key, const std::string& value) { opened().set(key, value); }

std::optional<std::string> JobStore::get(const std::string& key) { return opened().get(key); }

bool JobStore::lost() const {
  if (!store_) return false;
  const bool lost = store_->lost();
  if (const auto objection = store_->get(kObjection)) throw Error(*objection);
  return lost;
}

Store& JobStore::opened() {
  if (!store_) {
    store_ = open_store(identity_, waiter_);
    compare_sizes();
  }
  return *store_;
}

// Ranks that disagree would wait in the roll call for ranks that do not exist.
void JobStore::compare_sizes() {
  const std::string mine = concat(identity_.size);
  if (identity_.rank == 0) return store_->set(kSize, mine);
  const std::string theirs = await(kSize).value_or(mine);
  if (theirs == mine) return;
  const std::string objection =
      concat("init: rank ", identity_.rank, " expects ", mine, " ranks, but rank 0 expects ",
             theirs, "; WORLD_SIZE, or -n and --nnodes, must be the same everywhere");
  store_->set(kObjection, objection);
  await(kObjection);
  throw Error(objection);
}

std::optional<std::string> JobStore::await(const std::string& key) {
  while (true) {
    const bool lost = store_->lost();
    auto value = store_->get(key);
    if (value || lost || !waiter_.pause()) return value;
  }
}

}  // namespace closeranks::internal
