#include <sys/epoll.h>

#include <cstdio>
#include <cstdlib>
#include <exception>

#include "base/system.hpp"
#include "base/text.hpp"
#include "closeranks/errors.hpp"
#include "platform/network/rendezvous_host.hpp"
#include "transport/ucx/devices.hpp"
#include "transport/ucx/ucx.hpp"
#include "transport/ucx/worker.hpp"

namespace closeranks::internal {
namespace {

using ucx::Channel;
using ucx::Worker;

class UcxStream final : public Stream {
 public:
  UcxStream(Worker& worker, Channel& channel) : worker_(worker), channel_(channel) {}

  ~UcxStream() override {
    if (fork_guard_.inherited()) return;
    const auto held = worker_.lock();
    worker_.release(channel_);
  }

  std::size_t write(std::span<const iovec> parts) override {
    if (!channel_.has_room()) worker_.poll();
    const std::size_t bytes = channel_.closed() ? 0 : channel_.put(parts);
    if (bytes > 0) send_due();
    return bytes;
  }

  std::size_t read(std::span<const iovec> parts) override {
    if (!channel_.has_arrivals()) worker_.poll();
    const std::size_t bytes = channel_.get(parts);
    if (bytes > 0 && channel_.owes_room()) send_due();
    return bytes;
  }

  bool ended() const override { return channel_.closed() && !channel_.has_arrivals(); }

  // A peer may read everything and exit before its acknowledgement has left.
  std::size_t unsent() override {
    if (channel_.unacknowledged() > 0) worker_.poll();
    return channel_.closed() ? 0 : channel_.unacknowledged();
  }

  int descriptor() const override { return channel_.descriptor(); }

  std::uint32_t prepare_to_sleep(bool wants_room) override {
    const auto held = worker_.lock();
    if (!channel_.fall_asleep(wants_room)) return 0;
    worker_.take_over();
    return EPOLLIN;
  }

 private:
  void send_due() {
    const auto held = worker_.lock();
    channel_.send_due();
  }

  Worker& worker_;
  Channel& channel_;
  ForkGuard fork_guard_;
};

struct Started {
  std::mutex mutex;
  std::unique_ptr<Worker> worker;
};

// UCX's globals survive a fork, but not its thread, and their descriptors are the parent's.
void refuse_inherited_ucx() {
  static const ForkGuard first_start;
  if (first_start.inherited()) {
    throw Error(
        "UCX cannot be used in a process that was forked after UCX had started: start the process "
        "afresh (in Python, with the spawn method), or use TCP");
  }
}

// UCX's destructors run after this, and must not find a thread at work.
void shut_down_at_exit() {
  Started& started = per_process<Started>();
  const std::lock_guard guard(started.mutex);
  if (started.worker) started.worker->shut_down();
}

// On a thread that takes no signals, because the threads that UCX starts inherit its mask.
std::unique_ptr<Worker> make_worker() {
  const std::string devices = environment_value("UCX_NET_DEVICES")
                                  ? ""
                                  : join(ucx_devices(list_interfaces(rendezvous_addresses()),
                                                     read_settings().interface, "/sys"),
                                         ",");
  std::unique_ptr<Worker> worker;
  std::exception_ptr failure;
  start_thread("cr-ucx", [&] {
    try {
      worker = std::make_unique<Worker>(devices);
    } catch (...) {
      failure = std::current_exception();
    }
  }).join();
  if (failure) std::rethrow_exception(failure);
  return worker;
}

Worker& started_worker() {
  Started& started = per_process<Started>();
  const std::lock_guard guard(started.mutex);
  if (!started.worker) {
    refuse_inherited_ucx();
    started.worker = make_worker();
    std::atexit(shut_down_at_exit);
  }
  return *started.worker;
}

/// Has a line that ends in "<transport>/<device>" for each device in use.
std::string describe(Worker& worker) {
  char* text = nullptr;
  std::size_t bytes = 0;
  FILE* file = open_memstream(&text, &bytes);
  if (file == nullptr) return {};
  const auto held = worker.lock();
  ucx::ucp().context_print_info(worker.context(), file);
  std::fclose(file);
  std::string description(text, bytes);
  std::free(text);
  return description;
}

}  // namespace

void start_ucx() { started_worker(); }

bool ucx_drives(const std::string& device) {
  try {
    return describe(started_worker()).find("/" + device + "\n") != std::string::npos;
  } catch (const Error&) {
    return false;
  }
}

std::unique_ptr<Stream> make_ucx_stream(Fd socket) {
  Worker& worker = started_worker();
  const auto held = worker.lock();
  return std::make_unique<UcxStream>(worker, worker.open(std::move(socket)));
}

}  // namespace closeranks::internal
