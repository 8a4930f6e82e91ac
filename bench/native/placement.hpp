#pragma once

#include <chrono>
#include <thread>

#include "backend.hpp"
#include "options.hpp"
#include "ping_pong.hpp"
#include "shared_memory.hpp"

namespace bench {

/// The host of a virtual machine moves its CPUs between cores that share a cache and cores that do
/// not, which changes every time severalfold. This holds a measurement to one such placement, known
/// by the round trip of a flag between ranks 0 and 1. All ranks make the same calls.
class Placement {
 public:
  Placement(Backend& backend, const Options& options)
      : backend_(backend), wanted_(options.round_trip), patience_(options.patience) {
    if (wanted_ > 0 && backend.size() > 1) ping_pong_ = &map_shared<PingPong>(backend);
  }

  /// Whether the placement is the wanted one, or patience has run out.
  bool acceptable() {
    if (ping_pong_ == nullptr) return true;
    if (backend_.rank() == 1) ping_pong_->answer();
    round_trip_ = backend_.largest(backend_.rank() == 0 ? ping_pong_->serve() : 0);
    return patience_ <= 0 || (round_trip_ < wanted_ * kSpread && round_trip_ > wanted_ / kSpread);
  }

  /// Naps until it is acceptable, since a CPU is placed anew when it wakes. Patience pays for
  /// that, and for the seconds of measuring that were lost.
  void await(double lost_seconds = 0) {
    patience_ -= lost_seconds;
    while (!acceptable()) {
      const auto start = std::chrono::steady_clock::now();
      std::this_thread::sleep_for(kNap);
      const std::chrono::duration<double> nap = std::chrono::steady_clock::now() - start;
      patience_ -= backend_.largest(nap.count());
    }
  }

  /// The latest, in seconds; 0 if no placement was asked for.
  double round_trip() const { return round_trip_; }

 private:
  /// As in programs.py.
  static constexpr double kSpread = 2;
  static constexpr std::chrono::milliseconds kNap{2};

  Backend& backend_;
  double wanted_;
  double patience_;
  double round_trip_ = 0;
  PingPong* ping_pong_ = nullptr;
};

}  // namespace bench
