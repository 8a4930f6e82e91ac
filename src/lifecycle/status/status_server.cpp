#include "lifecycle/status/status_server.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>

#include "base/deadline.hpp"
#include "base/hash.hpp"
#include "base/memory_reserve.hpp"
#include "base/settings.hpp"
#include "base/socket/unix.hpp"
#include "base/text.hpp"
#include "lifecycle/status/communicator_report.hpp"
#include "runtime/communicator_impl.hpp"
#include "runtime/registry.hpp"

namespace closeranks::internal {
namespace {

constexpr int kMillisecondsBetweenLooks = 250;
constexpr std::chrono::seconds kTimeToTakeReport{1};

void hand_report_to(const Fd& asker, ByteSpan rest) {
  const TimePoint give_up = Clock::now() + kTimeToTakeReport;
  while (!rest.empty() && Clock::now() < give_up) {
    const ssize_t sent = ::send(asker.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) return;
    pollfd room{asker.get(), POLLOUT, 0};
    if (sent < 0) poll(&room, 1, kMillisecondsBetweenLooks);
    if (sent > 0) rest = rest.subspan(sent);
  }
}

}  // namespace

Phase::Phase(const char* name, Awaited awaited, std::uint64_t meeting, int id)
    : name_(name), awaited_(std::move(awaited)), meeting_(meeting), span_(name) {
  StatusServer& server = StatusServer::get();
  const std::lock_guard lock(server.mutex_);
  server.phases_.push_back(this);
  if (server.id_ < 0) server.id_ = id;
}

Phase Phase::of_init(int rank, const std::vector<int>& members) {
  // The ranks know nothing of each other yet, so only their environment tells jobs apart.
  std::uint64_t meeting = 0;
  for (const char* name : {"CLOSERANKS_JOB", "CLOSERANKS_STORE", "MASTER_PORT", "PMIX_NAMESPACE",
                           "SLURM_JOB_ID", "SLURM_STEP_ID"}) {
    meeting = mix(meeting, hash_text(environment_value(name).value_or("")));
  }
  for (const int id : members) meeting = mix(meeting, id);
  return {"init", [members] { return members; }, meeting | 1, members[rank]};
}

Phase::~Phase() {
  if (fork_guard_.inherited()) return;
  auto& server = per_process<StatusServer>();
  const std::lock_guard lock(server.mutex_);
  server.phases_.remove(this);
  ++server.phases_ended_;
}

void StatusServer::start() {
  const std::uint64_t process = Endpoint::get().address().process;
  listener_ =
      listen_on(concat(kStatusSockets, geteuid(), "/", getpid(), "/", process), SOCK_STREAM);
  changed_at_ = Clock::now();
  thread_.start("cr-status", [this] { serve(); });
}

void StatusServer::stop() {
  thread_.stop([this] { shutdown(listener_.get(), SHUT_RDWR); });
  listener_.reset();
  id_ = -1;
}

void StatusServer::serve() {
  pollfd asked{listener_.get(), POLLIN, 0};
  poll(&asked, 1, kMillisecondsBetweenLooks);
  note_running();
  // A report takes locks that calls need, so this thread must not wait for memory.
  const ReserveScope reserve;
  look_for_changes();
  if (asked.revents == 0) return;
  if (const Fd asker = accept_from(listener_)) hand_report_to(asker, report().encode());
}

void StatusServer::look_for_changes() {
  std::uint64_t changes = 0;
  for (const auto& impl : Registry::get().all()) {
    for (const ProgressQueue* queue : impl->queues()) {
      changes = mix(changes, queue->log().changes());
    }
  }
  const std::lock_guard lock(mutex_);
  changes = mix(changes, phases_ended_);
  if (std::exchange(changes_, changes) != changes) changed_at_ = Clock::now();
}

RankReport StatusServer::report() {
  const TimePoint now = Clock::now();
  const auto impls = Registry::get().all();
  std::unique_lock lock(mutex_);
  if (!impls.empty()) id_ = impls[0]->group().members[impls[0]->rank()];
  RankReport report{id_, now - changed_at_};
  for (const Phase* phase : phases_) {
    report.waits.push_back({phase->name_, std::max(now - phase->since_, Clock::duration()),
                            phase->awaited_ ? phase->awaited_() : std::vector<int>(), true,
                            phase->meeting_});
  }
  lock.unlock();
  for (const auto& impl : impls) report_on(*impl, report);
  return report;
}

}  // namespace closeranks::internal
