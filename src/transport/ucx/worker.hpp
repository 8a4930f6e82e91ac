#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "base/handles.hpp"
#include "transport/ucx/channel.hpp"
#include "transport/ucx/event.hpp"
#include "transport/ucx/library.hpp"

namespace closeranks::internal::ucx {

/// The process's UCX worker. All channels share it, since each worker takes many megabytes of a
/// device's buffers. Threads that poll a stream drive it; when none does, its own thread sleeps on
/// it. Once made, it lasts as long as the process.
class Worker final : public ChannelOwner {
 public:
  /// `devices` is a list as in UCX_NET_DEVICES. If it is empty, UCX's own setting holds.
  explicit Worker(const std::string& devices);

  ucp_context_h context() const override { return context_.get(); }
  ucp_worker_h handle() const override { return worker_.get(); }
  const std::string& address() const override { return address_; }
  const Fd& sockets() const override { return sockets_; }

  /// Makes progress, unless another thread is at the worker.
  void poll();
  std::unique_lock<std::mutex> lock();
  /// Closes every channel and ends the threads. The streams stay safe to call.
  void shut_down();

  // The rest needs the lock.
  Channel& open(Fd socket);
  void release(Channel& channel);
  ucp_ep_h endpoint_to(const std::string& peer_address) override;
  void revisit(std::uint64_t token) override { to_revisit_.push_back(token); }
  void note_unfinished_work() override;
  /// A thread that polled is about to stop.
  void take_over();

 private:
  static ucs_status_t on_message(void* self, const void* header, std::size_t header_bytes,
                                 void* data, std::size_t bytes, const ucp_am_recv_param_t* details);
  static void on_failure(void* self, ucp_ep_h endpoint, ucs_status_t status);
  Channel* find(std::uint64_t token);
  bool progress();
  void progress_briefly();
  void serve();
  void serve_sockets();

  std::unique_ptr<ucp_context, void (*)(ucp_context_h)> context_;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_;
  std::string address_;
  int worker_descriptor_ = -1;
  Fd sockets_;

  std::mutex mutex_;
  std::atomic<int> waiting_for_lock_{0};
  std::atomic<bool> polled_{false};
  Event rouse_thread_;
  bool armed_ = false;
  bool stopped_ = false;

  std::unordered_map<std::uint64_t, std::unique_ptr<Channel>> channels_;
  std::vector<std::uint64_t> to_revisit_;
  /// One for each peer until it fails. UCX pairs the endpoints of two workers in the order of
  /// their making, so with one for each channel, closing one could break another channel.
  std::map<std::string, ucp_ep_h> endpoints_;
  std::vector<ucp_ep_h> failed_endpoints_;
  std::thread thread_;
};

}  // namespace closeranks::internal::ucx
