#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <span>

#include "transport/ucx/event.hpp"
#include "transport/ucx/library.hpp"
#include "transport/ucx/ring.hpp"
#include "transport/ucx/wire_up.hpp"

namespace closeranks::internal::ucx {

inline constexpr unsigned kMessageId = 0;

/// Heads every active message. UCX keeps no order among them, so each says where its bytes belong.
struct Header {
  std::uint64_t token;
  std::uint64_t position;
  /// The sender's counts for the opposite direction.
  std::uint64_t arrived;
  std::uint64_t consumed;
};

/// What a channel needs of the UCX worker that all channels share. Callers hold the worker's lock.
class ChannelOwner {
 public:
  virtual ucp_context_h context() const = 0;
  virtual ucp_worker_h handle() const = 0;
  virtual const std::string& address() const = 0;
  /// The epoll set for the channels' wire-up sockets.
  virtual const Fd& sockets() const = 0;
  /// Null if UCX has no route there.
  virtual ucp_ep_h endpoint_to(const std::string& peer_address) = 0;
  /// Has the channel send what is due, once UCX's callbacks have returned.
  virtual void revisit(std::uint64_t token) = 0;
  /// UCX has work that its descriptor may not announce.
  virtual void note_unfinished_work() = 0;

 protected:
  ~ChannelOwner() = default;
};

/// One end of a stream. A byte goes from the writer's ring to the same place in the reader's, which
/// acknowledges it on arrival. The writer is never more than a ring ahead of the reading.
///
/// It outlives its stream for as long as UCX holds a pointer into it.
class Channel {
 public:
  Channel(ChannelOwner& worker, Fd socket, std::uint64_t token);

  // For the stream's user, without the worker's lock.
  std::size_t put(std::span<const iovec> parts);
  std::size_t get(std::span<const iovec> parts);
  bool has_room() const { return written_ - peer_consumed_ < Ring::kBytes; }
  bool has_arrivals() const { return arrived_ != consumed_; }
  bool owes_room() const;
  bool closed() const { return closed_; }
  std::size_t unacknowledged() const { return written_ - peer_arrived_; }
  int descriptor() const { return event_.descriptor(); }

  // The rest needs the worker's lock.
  std::uint64_t token() const { return token_; }
  ucp_ep_h endpoint() const { return endpoint_; }
  void on_socket_event();
  ucs_status_t on_message(const Header& header, void* data, std::size_t bytes, bool rendezvous);
  /// Sends whatever is due. Not from one of UCX's callbacks.
  void send_due();
  /// False if there is something to do already. Otherwise descriptor() will announce it, once.
  bool fall_asleep(bool wants_room);
  /// What has arrived stays readable.
  void close();
  /// The stream has gone.
  void abandon();
  bool disposable() const { return abandoned_ && busy_.empty(); }

 private:
  /// A send or a receive that UCX has not finished.
  struct Transfer {
    Channel* channel;
    std::list<Transfer>::iterator place;
    Header header;
    std::size_t bytes_to_receive;
  };

  Transfer& begin_transfer(const Header& header, std::size_t bytes_to_receive);
  void track(Transfer& transfer, ucs_status_ptr_t request);
  void finish(Transfer& transfer, ucs_status_t status);
  static void on_finished(void* request, ucs_status_t status, void* transfer);
  void send(std::size_t bytes);
  void fetch(const Header& header, void* remote_data, std::size_t bytes);
  void note_arrival(std::uint64_t position, std::size_t bytes);
  bool has_news() const;
  void wake_on_news();

  ChannelOwner& worker_;
  std::uint64_t token_;
  Ring outgoing_;
  Ring incoming_;
  Event event_;
  WireUp wire_up_;
  ucp_ep_h endpoint_ = nullptr;
  std::uint64_t peer_token_ = 0;

  // Positions in the outgoing direction, from the furthest on.
  std::atomic<std::uint64_t> written_{0};
  std::uint64_t sent_ = 0;
  std::atomic<std::uint64_t> peer_arrived_{0};
  std::atomic<std::uint64_t> peer_consumed_{0};

  // Positions in the incoming direction.
  std::atomic<std::uint64_t> arrived_{0};
  std::atomic<std::uint64_t> consumed_{0};
  std::uint64_t reported_arrived_ = 0;
  std::atomic<std::uint64_t> reported_consumed_{0};
  /// Starts and ends of the pieces that have overtaken others.
  std::map<std::uint64_t, std::uint64_t> early_;

  std::list<Transfer> busy_;
  std::list<Transfer> spare_;
  std::atomic<bool> closed_{false};
  bool abandoned_ = false;
  bool asleep_ = false;
  bool wants_room_ = false;
};

}  // namespace closeranks::internal::ucx
