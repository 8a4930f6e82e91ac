#include "rendezvous/store/directory_backend.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cctype>
#include <cerrno>
#include <cstdio>

#include "base/descriptor_limit.hpp"
#include "base/handles.hpp"
#include "base/hash.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "rendezvous/store/entries.hpp"
#include "rendezvous/store/store_session.hpp"

namespace closeranks::internal {
namespace {

constexpr std::size_t kReadableLetters = 64;
constexpr int kAttemptsToPost = 8;

bool vanished() { return errno == ENOENT || errno == ESTALE; }

}  // namespace

DirectoryBackend::DirectoryBackend(const std::string& directory, const std::string& job)
    : folder_(std::filesystem::path(directory) / ("closeranks-" + public_name(job))) {
  std::error_code left_to_the_first_post;
  std::filesystem::create_directories(directory, left_to_the_first_post);
}

DirectoryBackend::~DirectoryBackend() { rmdir(folder_.c_str()); }

void DirectoryBackend::post(const std::string& key, const std::string& value) {
  // A rank that is leaving may remove the folder between the two steps.
  for (int attempt = 0; attempt < kAttemptsToPost; ++attempt) {
    if (mkdir(folder_.c_str(), S_IRWXU) != 0 && errno != EEXIST) break;
    if (publish(key, value, true)) return;
  }
  fail("write to");
}

void DirectoryBackend::post_first(const std::string& key, const std::string& value) {
  publish(key, value, false);
}

// A file gets its name only when it is whole. False if the folder has gone.
bool DirectoryBackend::publish(const std::string& key, const std::string& value,
                               bool replace) const {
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

std::optional<std::string> DirectoryBackend::read(const std::string& key) {
  // Opening the folder makes NFS forget that a file was missing.
  const Fd folder(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  const Fd file(folder ? openat(folder.get(), path_of(key).filename().c_str(), O_RDONLY | O_CLOEXEC)
                       : -1);
  std::string value(kLongestValue, '\0');
  const ssize_t length = file ? ::read(file.get(), value.data(), value.size()) : -1;
  if (length >= 0) return value.substr(0, static_cast<std::size_t>(length));
  if (!vanished()) fail("read from");
  return std::nullopt;
}

void DirectoryBackend::erase(const std::string& key) { unlink(path_of(key).c_str()); }

void DirectoryBackend::clear() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

std::filesystem::path DirectoryBackend::path_of(const std::string& key) const {
  std::string name = key.substr(0, kReadableLetters);
  for (char& letter : name) letter = std::isalnum(letter & 0xff) != 0 ? letter : '-';
  return folder_ / concat(name, ".", hash_text(key));
}

void DirectoryBackend::fail(const char* action) const {
  const int error = errno;
  const std::string reason =
      concat(std::generic_category().message(error), descriptor_advice(error));
  throw Error(concat("init: could not ", action, " ", folder_.parent_path().string(),
                     ", which CLOSERANKS_STORE names: ", reason));
}

}  // namespace closeranks::internal
