// Join requests as files in a shared directory. One that is read before it is whole fails the check
// of its signature, and the newcomer writes it again.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "base/descriptor_limit.hpp"
#include "base/handles.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "rendezvous/join/join_transport.hpp"
#include "rendezvous/join/signing.hpp"
#include "rendezvous/store/store_session.hpp"

namespace closeranks::internal {
namespace {

std::string request_prefix(const JobAddress& job) {
  return concat("closeranks-join-request-", public_name(job.key), "-");
}

class DirectoryJoinClient final : public JoinClient {
 public:
  explicit DirectoryJoinClient(const JobAddress& job)
      : path_(concat(job.place.directory, "/", request_prefix(job), random_word())),
        action_(concat("write to ", job.place.directory, ", which CLOSERANKS_STORE names")) {
    std::error_code left_to_the_first_request;
    std::filesystem::create_directories(job.place.directory, left_to_the_first_request);
  }

  ~DirectoryJoinClient() override {
    if (!fork_guard_.inherited()) unlink(path_.c_str());
  }

  void send_request(const std::string& signed_bytes) override {
    const int number =
        open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (number < 0 && errno == EEXIST) return;
    const Fd file(number, action_.c_str());
    if (write(file.get(), signed_bytes.data(), signed_bytes.size()) < 0 && errno != ESTALE) {
      throw_system_error(action_.c_str());
    }
  }

 private:
  std::string path_;
  std::string action_;
  ForkGuard fork_guard_;
};

class DirectoryJoinServer final : public JoinServer {
 public:
  explicit DirectoryJoinServer(const JobAddress& job)
      : directory_(job.place.directory), prefix_(request_prefix(job)) {}

  void collect(std::vector<std::string>& signed_bytes) override {
    std::error_code error;
    for (std::filesystem::directory_iterator entry(directory_, error), end;
         !error && entry != end && signed_bytes.size() < kMostRequestsAtOnce;
         entry.increment(error)) {
      const std::filesystem::path& path = entry->path();
      if (!path.filename().string().starts_with(prefix_)) continue;
      signed_bytes.push_back(contents(path));
      unlink(path.c_str());
    }
    note_if_out_of_descriptors(error.value());
  }

 private:
  static std::string contents(const std::filesystem::path& path) {
    const Fd file(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC));
    if (!file) note_if_out_of_descriptors(errno);
    std::string bytes(kLongestSigned + 1, '\0');
    const ssize_t length = file ? read(file.get(), bytes.data(), bytes.size()) : 0;
    return bytes.substr(0, length > 0 ? static_cast<std::size_t>(length) : 0);
  }

  std::filesystem::path directory_;
  std::string prefix_;
};

}  // namespace

std::unique_ptr<JoinClient> directory_join_client(const JobAddress& job) {
  return std::make_unique<DirectoryJoinClient>(job);
}

std::unique_ptr<JoinServer> directory_join_server(const JobAddress& job) {
  return std::make_unique<DirectoryJoinServer>(job);
}

}  // namespace closeranks::internal
