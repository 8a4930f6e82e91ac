#include "diagnostics/status_client.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <map>
#include <set>

#include "base/socket/unix.hpp"
#include "base/system.hpp"
#include "base/text.hpp"
#include "base/waiter.hpp"

namespace closeranks::internal {
namespace {

constexpr std::chrono::seconds kTimeToReport{5};
constexpr std::size_t kAskedAtOnce = 64;
constexpr std::size_t kLongestReport = 16 << 20;

struct StatusSocket {
  std::string socket;
  uid_t user = 0;
  int pid = 0;
  std::uint64_t process = 0;
};

std::vector<StatusSocket> find_servers() {
  std::ifstream table("/proc/net/unix");
  if (!table) throw_system_error("read /proc/net/unix");
  const std::string prefix = concat(" @", kStatusSockets);
  std::map<std::string, StatusSocket> servers;  // An accepted socket has its listener's name.
  for (std::string line; std::getline(table, line);) {
    const std::size_t start = line.find(prefix);
    if (start == std::string::npos) continue;
    StatusSocket server{line.substr(start + 2)};
    std::istringstream fields(line.substr(start + prefix.size()));
    if (char slash = 0; fields >> server.user >> slash >> server.pid >> slash >> server.process) {
      servers[server.socket] = server;
    }
  }
  std::vector<StatusSocket> found;
  found.reserve(servers.size());
  for (const auto& [name, server] : servers) found.push_back(server);
  return found;
}

std::string read_about(int pid, const char* file) {
  std::ostringstream text;
  text << std::ifstream(concat("/proc/", pid, "/", file)).rdbuf();
  return text.str();
}

struct ProcessState {
  char state = '?';
  int parent = 0;
};

ProcessState state_of(int pid) {
  const std::string line = read_about(pid, "stat");
  ProcessState found;
  std::istringstream(line.substr(line.rfind(')') + 1)) >> found.state >> found.parent;
  return found;
}

bool descends_from(int pid, const std::vector<int>& ancestors) {
  while (pid > 0 && std::ranges::count(ancestors, pid) == 0) pid = state_of(pid).parent;
  return pid > 0;
}

std::string command_of(int pid) {
  std::string words = read_about(pid, "cmdline");
  std::ranges::replace_if(
      words, [](char letter) { return static_cast<unsigned char>(letter) < ' '; }, ' ');
  words.erase(words.find_last_not_of(' ') + 1);
  return words.erase(0, words.rfind('/', words.find(' ')) + 1);
}

/// False if time runs out first.
bool read_to_end(const Fd& socket, Bytes& bytes, const Waiter& waiter) {
  std::array<std::byte, 4096> chunk{};
  while (bytes.size() < kLongestReport && waiter.await(socket.get(), POLLIN)) {
    const ssize_t length = recv(socket.get(), chunk.data(), chunk.size(), 0);
    if (length == 0 || (length < 0 && errno != EAGAIN && errno != EINTR)) return true;
    if (length > 0) append(bytes, std::span(chunk).first(length));
  }
  return false;
}

/// False if the process has ended meanwhile.
bool take_report(const Dialled& dialled, Answer& answer, const Waiter& waiter) {
  Bytes bytes;
  if (dialled.busy || (dialled.socket && !read_to_end(dialled.socket, bytes, waiter))) {
    answer.no_report_reason = concat("has not answered within ", kTimeToReport.count(), " s");
    return true;
  }
  if (bytes.empty()) return false;
  try {
    answer.report = RankReport::decode(bytes);
  } catch (const Error&) {
    answer.no_report_reason = "runs another version of closeranks";
  }
  return true;
}

void ask_at_once(std::span<const StatusSocket> servers, std::vector<Answer>& answers) {
  std::vector<std::pair<Answer, Dialled>> asked;
  for (const StatusSocket& server : servers) {
    Answer answer{server.process, server.pid, command_of(server.pid)};
    const char state = state_of(server.pid).state;
    if (state == 'T' || state == 't') {
      answer.no_report_reason =
          state == 'T' ? "is stopped by a signal" : "is stopped by a debugger";
      answers.push_back(std::move(answer));
    } else {
      asked.emplace_back(std::move(answer), dial(server.socket, SOCK_STREAM));
    }
  }
  const Waiter waiter(kTimeToReport);
  for (auto& [answer, dialled] : asked) {
    if (take_report(dialled, answer, waiter)) answers.push_back(std::move(answer));
  }
}

/// Asks the status servers that are `wanted`, and takes them off the list.
template <class Wanted>
void ask_some(std::vector<StatusSocket>& servers, std::vector<Answer>& answers, Wanted&& wanted) {
  const auto others = std::stable_partition(servers.begin(), servers.end(), wanted);
  for (std::span<const StatusSocket> rest(servers.data(), others - servers.begin());
       !rest.empty();) {
    const std::size_t count = std::min(rest.size(), kAskedAtOnce);
    ask_at_once(rest.first(count), answers);
    rest = rest.subspan(count);
  }
  servers.erase(servers.begin(), others);
}

}  // namespace

Answers ask_processes(const std::vector<int>& pids) {
  std::vector<StatusSocket> servers = find_servers();
  const auto chosen = [&](const StatusSocket& server) {
    return pids.empty() || descends_from(server.pid, pids);
  };
  Answers answers;
  std::erase_if(servers, [&](const StatusSocket& server) {
    if (server.user != geteuid() && chosen(server)) ++answers.of_other_users;
    return server.user != geteuid();
  });
  ask_some(servers, answers.own, chosen);

  std::set<std::uint64_t> peers;
  for (const Answer& answer : answers.own) {
    if (!answer.report) continue;
    for (const RankReport::Member& member : answer.report->members) peers.insert(member.process);
  }
  ask_some(servers, answers.own,
           [&](const StatusSocket& server) { return peers.contains(server.process); });
  return answers;
}

}  // namespace closeranks::internal
