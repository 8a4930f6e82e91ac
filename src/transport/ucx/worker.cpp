#include "transport/ucx/worker.hpp"

#include <poll.h>
#include <sys/epoll.h>

#include <array>
#include <cstring>

#include "base/system.hpp"

namespace closeranks::internal::ucx {
namespace {

// How soon the thread notices that polling has stopped without a word.
constexpr int kStandBackMilliseconds = 1;

ucp_context_h make_context(const std::string& devices) {
  ucp_config_t* read = nullptr;
  ucp().check(ucp().config_read(nullptr, nullptr, &read), "read its configuration");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> config(read, ucp().config_release);
  if (!devices.empty()) {
    ucp().check(ucp().config_modify(read, "NET_DEVICES", devices.c_str()), "choose its devices");
  }
  // Only with tag matching does UCX avoid transports that cannot wake a sleeper, such as EFA's.
  const ucp_params_t wanted{.field_mask = UCP_PARAM_FIELD_FEATURES,
                            .features = UCP_FEATURE_AM | UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
  ucp_context_h context = nullptr;
  ucp().check(ucp().init_version(UCP_API_MAJOR, UCP_API_MINOR, &wanted, read, &context), "start");
  return context;
}

ucp_worker_h make_worker(ucp_context_h context) {
  const ucp_worker_params_t wanted{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h worker = nullptr;
  ucp().check(ucp().worker_create(context, &wanted, &worker), "create a worker");
  return worker;
}

std::string address_of(ucp_worker_h worker) {
  ucp_worker_attr_t found{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
  ucp().check(ucp().worker_query(worker, &found), "tell its address");
  std::string address(reinterpret_cast<const char*>(found.address), found.address_length);
  ucp().worker_release_address(worker, found.address);
  return address;
}

void close_at_once(ucp_ep_h endpoint) {
  const ucp_request_param_t force{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = UCP_EP_CLOSE_FLAG_FORCE};
  ucs_status_ptr_t request = ucp().ep_close_nbx(endpoint, &force);
  if (UCS_PTR_IS_PTR(request)) ucp().request_free(request);
}

}  // namespace

Worker::Worker(const std::string& devices)
    : context_(make_context(devices), ucp().cleanup),
      worker_(make_worker(context()), ucp().worker_destroy),
      address_(address_of(handle())),
      sockets_(epoll_create1(EPOLL_CLOEXEC), "create an epoll set") {
  const ucp_am_handler_param_t handler{
      .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                    UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
      .id = kMessageId,
      .flags = UCP_AM_FLAG_WHOLE_MSG,
      .cb = on_message,
      .arg = this};
  ucp().check(ucp().worker_set_am_recv_handler(handle(), &handler), "receive messages");
  ucp().check(ucp().worker_get_efd(handle(), &worker_descriptor_), "offer a descriptor");
  thread_ = start_thread("cr-ucx", [this] { serve(); });
}

void Worker::poll() {
  // The mutex is unfair: a thread that polls in a loop would keep the others from it.
  if (waiting_for_lock_.load(std::memory_order_relaxed) > 0) return;
  const std::unique_lock held(mutex_, std::try_to_lock);
  if (!held || stopped_) return;
  polled_.store(true, std::memory_order_relaxed);
  if (progress()) note_unfinished_work();
}

std::unique_lock<std::mutex> Worker::lock() {
  const Counted waiting(waiting_for_lock_);
  return std::unique_lock(mutex_);
}

void Worker::shut_down() {
  auto held = lock();
  if (std::exchange(stopped_, true)) return;
  for (const auto& [token, channel] : channels_) channel->close();
  rouse_thread_.raise();
  held.unlock();
  thread_.join();
  held.lock();
  for (const auto& [address, endpoint] : std::exchange(endpoints_, {})) close_at_once(endpoint);
  progress_briefly();
  worker_.reset();
}

Channel& Worker::open(Fd socket) {
  const std::uint64_t token = random_word();
  auto channel = std::make_unique<Channel>(*this, std::move(socket), token);
  if (stopped_) channel->close();
  return *channels_.emplace(token, std::move(channel)).first->second;
}

void Worker::release(Channel& channel) {
  channel.abandon();
  if (channel.disposable()) channels_.erase(channel.token());
}

ucp_ep_h Worker::endpoint_to(const std::string& peer_address) {
  if (const auto known = endpoints_.find(peer_address); known != endpoints_.end()) {
    return known->second;
  }
  const ucp_ep_params_t wanted{
      .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                    UCP_EP_PARAM_FIELD_ERR_HANDLER,
      .address = reinterpret_cast<const ucp_address_t*>(peer_address.data()),
      .err_mode = UCP_ERR_HANDLING_MODE_PEER,
      .err_handler = {on_failure, this}};
  ucp_ep_h endpoint = nullptr;
  if (ucp().ep_create(handle(), &wanted, &endpoint) != UCS_OK) return nullptr;
  return endpoints_[peer_address] = endpoint;
}

void Worker::note_unfinished_work() {
  if (std::exchange(armed_, false)) rouse_thread_.raise();
}

void Worker::take_over() {
  polled_.store(false, std::memory_order_relaxed);
  if (!armed_) rouse_thread_.raise();
}

ucs_status_t Worker::on_message(void* self, const void* header, std::size_t header_bytes,
                                void* data, std::size_t bytes, const ucp_am_recv_param_t* details) {
  Header aligned{};
  if (header_bytes != sizeof aligned) return UCS_OK;
  std::memcpy(&aligned, header, sizeof aligned);
  Channel* channel = static_cast<Worker*>(self)->find(aligned.token);
  if (channel == nullptr) return UCS_OK;
  return channel->on_message(aligned, data, bytes,
                             (details->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0);
}

void Worker::on_failure(void* self, ucp_ep_h endpoint, ucs_status_t /*status*/) {
  Worker& worker = *static_cast<Worker*>(self);
  for (const auto& [token, channel] : worker.channels_) {
    if (channel->endpoint() == endpoint) channel->close();
  }
  const auto leads_there = [endpoint](const auto& entry) { return entry.second == endpoint; };
  if (std::erase_if(worker.endpoints_, leads_there) > 0) {
    worker.failed_endpoints_.push_back(endpoint);
    worker.note_unfinished_work();
  }
}

Channel* Worker::find(std::uint64_t token) {
  const auto found = channels_.find(token);
  return found == channels_.end() ? nullptr : found->second.get();
}

bool Worker::progress() {
  const bool moved =
      ucp().worker_progress(handle()) != 0 || !failed_endpoints_.empty() || !to_revisit_.empty();
  for (ucp_ep_h endpoint : std::exchange(failed_endpoints_, {})) close_at_once(endpoint);
  while (!to_revisit_.empty()) {
    Channel* channel = find(to_revisit_.back());
    to_revisit_.pop_back();
    if (channel == nullptr) continue;
    channel->send_due();
    if (channel->disposable()) channels_.erase(channel->token());
  }
  return moved;
}

void Worker::progress_briefly() {
  constexpr int kMostRounds = 16;
  for (int round = 0; round < kMostRounds; ++round) {
    if (!progress()) return;
  }
}

// While others poll, the worker is left unarmed, so that messages raise no interrupts and wake no
// thread.
void Worker::serve() {
  std::array<pollfd, 3> watched{{{sockets_.get(), POLLIN},
                                 {rouse_thread_.descriptor(), POLLIN},
                                 {worker_descriptor_, POLLIN}}};
  for (;;) {
    auto held = lock();
    if (stopped_) return;
    armed_ = false;
    rouse_thread_.clear();
    if (watched[0].revents != 0) serve_sockets();
    const bool stands_back = polled_.exchange(false, std::memory_order_relaxed);
    armed_ = !stands_back && !progress() && ucp().worker_arm(handle()) == UCS_OK;
    const bool armed = armed_;
    held.unlock();
    if (armed) {
      ::poll(watched.data(), watched.size(), -1);
    } else {
      ::poll(watched.data(), watched.size() - 1, stands_back ? kStandBackMilliseconds : 0);
    }
  }
}

void Worker::serve_sockets() {
  std::array<epoll_event, 64> events{};
  const int count = epoll_wait(sockets_.get(), events.data(), events.size(), 0);
  // Bytes that reached this host before a hang-up should still be read.
  progress_briefly();
  for (int index = 0; index < count; ++index) {
    if (Channel* channel = find(events[index].data.u64)) channel->on_socket_event();
  }
}

}  // namespace closeranks::internal::ucx
