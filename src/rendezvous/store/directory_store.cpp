#include "rendezvous/store/directory_store.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cstdio>
#include <numeric>
#include <thread>

#include "base/descriptor_limit.hpp"
#include "base/handles.hpp"
#include "base/hash.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "rendezvous/store/entries.hpp"
#include "rendezvous/store/store_session.hpp"
#include "rendezvous/store/used_store.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kReadableLetters = 64;
constexpr int kAttemptsToWrite = 8;
constexpr std::chrono::seconds kTimeToReadLastEntries{1};

bool vanished() { return errno == ENOENT || errno == ESTALE; }

std::string nonce_key(int rank) { return concat("nonce/", rank); }
std::string reply_key(const std::string& nonce) { return "reply/" + nonce; }

}  // namespace

DirectoryStore::DirectoryStore(const Identity& identity, const Waiter& waiter)
    : folder_(concat(identity.place.directory, "/closeranks-", public_name(identity.job))),
      rank_(identity.rank),
      timer_(identity.size) {
  std::error_code reported_by_the_first_write;
  std::filesystem::create_directories(identity.place.directory, reported_by_the_first_write);
  try {
    if (rank_ == 0) {
      prefix_ = concat(random_word(), "/");
      answered_nonces_.resize(identity.size);
      awaited_.resize(identity.size - 1);
      std::iota(awaited_.begin(), awaited_.end(), 1);
      overwrite(presence_key(0), "1");
    } else {
      ask_for_prefix(waiter);
    }
  } catch (...) {
    erase(nonce_key(rank_));
    rmdir(folder_.c_str());
    throw;
  }
}

// Nothing here calls check_interrupt(), so the handler cannot swallow a Ctrl-C.
DirectoryStore::~DirectoryStore() {
  try {
    erase(presence_key(rank_));
    if (rank_ == 0) remove_when_unused();
  } catch (const std::exception&) {
    // A later job ignores the files that stay, and removes them.
  }
  rmdir(folder_.c_str());
}

void DirectoryStore::set(const std::string& key, const std::string& value) {
  per_process<UsedStore>().id = hash_text(prefix_);
  publish(concat(prefix_, "entry/", key), value, false);
}

std::optional<std::string> DirectoryStore::get(const std::string& key) {
  reply_to_nonces();
  return read(concat(prefix_, "entry/", key));
}

bool DirectoryStore::lost() const { return rank_ != 0 && !read(presence_key(0)); }

void DirectoryStore::ask_for_prefix(const Waiter& waiter) {
  const std::string nonce = concat(random_word());
  bool used = false;
  do {
    if (!timer_.due()) continue;
    auto prefix = read(reply_key(nonce));
    used = prefix && hash_text(*prefix) == per_process<UsedStore>().id;
    if (prefix && !used) {
      prefix_ = std::move(*prefix);
      publish(presence_key(rank_), "1", false);
      return erase(nonce_key(rank_));
    }
    // The rank 0 of an earlier attempt may have removed the folder.
    if (read(nonce_key(rank_)) != nonce) overwrite(nonce_key(rank_), nonce);
  } while (waiter.pause());
  if (used) UsedStore::throw_not_replaced(waiter.timeout());
  throw Timeout(concat("init timed out after ", waiter.timeout().count(),
                       " s waiting for rank 0, with the same WORLD_SIZE and CLOSERANKS_JOB"),
                {0});
}

void DirectoryStore::reply_to_nonces() {
  const TimePoint start = Clock::now();
  if (start < next_replies_ || !timer_.due()) return;
  std::erase_if(awaited_, [&](int rank) {
    const auto nonce = read(nonce_key(rank));
    if (nonce && *nonce != answered_nonces_[rank]) {
      overwrite(reply_key(*nonce), prefix_);
      answered_nonces_[rank] = *nonce;
    }
    return !answered_nonces_[rank].empty() && read(presence_key(rank));
  });
  // An all-gather gets every rank's key, and a round of replies for each would be quadratic.
  next_replies_ = start + 2 * (Clock::now() - start);
}

void DirectoryStore::remove_when_unused() const {
  const Deadline deadline(kTimeToReadLastEntries);
  for (int rank = 1; rank < std::ssize(answered_nonces_); ++rank) {
    while (!deadline.passed() && read(presence_key(rank))) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

std::string DirectoryStore::presence_key(int rank) const {
  return concat(prefix_, "present/", rank);
}

void DirectoryStore::overwrite(const std::string& key, const std::string& value) const {
  // A rank that is leaving may remove the folder between the two steps.
  for (int attempt = 0; attempt < kAttemptsToWrite; ++attempt) {
    if (mkdir(folder_.c_str(), S_IRWXU) != 0 && errno != EEXIST) break;
    if (publish(key, value, true)) return;
  }
  fail("write to");
}

// A file gets its name only when it is whole. False if the folder has gone.
bool DirectoryStore::publish(const std::string& key, const std::string& value, bool replace) const {
  const std::filesystem::path draft = folder_ / concat("draft-", random_word());
  const std::filesystem::path target = path_of(key);
  Fd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  errno = file ? ENOSPC : errno;  // A short write sets none.
  bool done = file && write(file.get(), value.data(), value.size()) == std::ssize(value);
  if (done) {
    file.reset();  // NFS sends the data on close.
    done = (replace ? std::rename : link)(draft.c_str(), target.c_str()) == 0 || errno == EEXIST;
  }
  const int error = errno;
  unlink(draft.c_str());
  errno = error;
  if (!done && !vanished()) fail("write to");
  return done;
}

std::optional<std::string> DirectoryStore::read(const std::string& key) const {
  // Opening the folder makes NFS forget that a file was missing.
  const Fd folder(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const Fd file(folder ? openat(folder.get(), path_of(key).filename().c_str(), O_RDONLY | O_CLOEXEC)
                       : -1);
  struct stat status {};
  const bool found = file && fstat(file.get(), &status) == 0;
  std::string value(std::min<std::size_t>(status.st_size, kMostStoredBytes), '\0');
  const ssize_t length = found ? ::read(file.get(), value.data(), value.size()) : -1;
  if (length >= 0) return value.substr(0, static_cast<std::size_t>(length));
  if (!vanished()) fail("read from");
  return std::nullopt;
}

void DirectoryStore::erase(const std::string& key) const { unlink(path_of(key).c_str()); }

std::filesystem::path DirectoryStore::path_of(const std::string& key) const {
  std::string name = key.substr(0, kReadableLetters);
  for (char& letter : name) letter = std::isalnum(letter & 0xff) != 0 ? letter : '-';
  return folder_ / concat(name, ".", hash_text(key));
}

void DirectoryStore::fail(const char* action) const {
  const int error = errno;
  const std::string reason =
      concat(std::generic_category().message(error), descriptor_advice(error));
  throw Error(concat("init: could not ", action, " ", folder_.parent_path().string(),
                     ", which CLOSERANKS_STORE names: ", reason));
}

}  // namespace closeranks::internal
