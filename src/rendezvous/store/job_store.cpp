#include "rendezvous/store/job_store.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "rendezvous/store/directory_store.hpp"
#include "rendezvous/store/socket_store.hpp"

namespace closeranks::internal {
namespace {

const char* const kSize = "job-size";
const char* const kSizeMismatch = "size-mismatch";
/// How long a rank that has failed already looks for the store. Rank 0 may have failed alike.
constexpr std::chrono::duration<double> kWaitToReport{3};

std::unique_ptr<Store> open_store(const Identity& identity, const Waiter& waiter) {
  if (identity.place.kind == RendezvousAddress::Kind::directory) {
    return std::make_unique<DirectoryStore>(identity, waiter);
  }
  return std::make_unique<SocketStore>(identity, waiter);
}

}  // namespace

JobStore::JobStore(Identity identity, std::chrono::duration<double> timeout)
    : identity_(std::move(identity)), waiter_(timeout) {}

void JobStore::set(const std::string& key, const std::string& value) {
  if (!store_ && key == kFailureKey) waiter_ = Waiter(std::min(waiter_.timeout(), kWaitToReport));
  opened().set(key, value);
}

std::optional<std::string> JobStore::get(const std::string& key) { return opened().get(key); }

bool JobStore::lost() const {
  if (!store_) return false;
  const bool lost = store_->lost();
  if (const auto mismatch = store_->get(kSizeMismatch)) throw Error(*mismatch);
  return lost;
}

Store& JobStore::opened() {
  if (!store_) {
    store_ = open_store(identity_, waiter_);
    compare_sizes();
  }
  return *store_;
}

// Ranks that disagree would wait in the all-gather for ranks that do not exist.
void JobStore::compare_sizes() {
  const std::string mine = concat(identity_.size);
  if (identity_.rank == 0) return store_->set(kSize, mine);
  const std::string theirs = await(kSize).value_or(mine);
  if (theirs == mine) return;
  const std::string mismatch =
      concat("init: rank ", identity_.rank, " expects ", mine, " ranks, but rank 0 expects ",
             theirs, "; WORLD_SIZE, or -n and --nnodes, must be the same everywhere");
  store_->set(kSizeMismatch, mismatch);
  await(kSizeMismatch);
  throw Error(mismatch);
}

std::optional<std::string> JobStore::await(const std::string& key) {
  while (true) {
    store_->keep_connected();
    const bool lost = store_->lost();
    auto value = store_->get(key);
    if (value || lost || !waiter_.pause()) return value;
  }
}

}  // namespace closeranks::internal
