#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "base/serialize.hpp"
#include "stage.hpp"

namespace closeranks::internal::simulation {

/// A channel for each ordered pair of processes. Like TCP it delays, but keeps the order, and loses
/// only a suffix.
class Network {
 public:
  struct Delivery {
    /// The last two come from the kernel, and may overtake messages.
    enum class Kind : std::uint8_t { message, death, lost_touch };

    Kind kind;
    int sender;
    Time arrival;
    Bytes message;
  };

  explicit Network(Stage& stage);

  void send(int sender, int receiver, Bytes message, Time departure);
  void hold(int sender, int receiver, Time until);
  void sever(int one, int other);
  void crash(int process, bool loses_messages, bool confirmed);

  bool cut_for_good(int sender, int receiver) const {
    return channel(sender, receiver).held_until >= kForever;
  }

  /// Hands over what has arrived, and sets the receiver's alarm for the rest.
  template <class Take>
  void deliver(int receiver, Take&& take) {
    std::vector<Delivery>& inbox = inboxes_[receiver];
    auto kept = inbox.begin();
    for (Delivery& delivery : inbox) {
      const Time due = due_time(delivery, receiver);
      if (due <= stage_.now) {
        take(delivery);
      } else if (due < kForever) {
        stage_.wake(receiver, due);
        std::swap(*kept++, delivery);
      }
    }
    inbox.erase(kept, inbox.end());
  }

 private:
  struct Channel {
    Time latency;
    Time last_arrival = 0;
    Time held_until = 0;
  };

  Channel& channel(int sender, int receiver) { return channels_[receiver * size_ + sender]; }
  const Channel& channel(int sender, int receiver) const {
    return channels_[receiver * size_ + sender];
  }
  Time due_time(const Delivery& delivery, int receiver) const;
  void post(int receiver, Delivery delivery);

  Stage& stage_;
  int size_;
  std::vector<Channel> channels_;
  std::vector<std::vector<Delivery>> inboxes_;
  std::vector<bool> dead_;
};

}  // namespace closeranks::internal::simulation
