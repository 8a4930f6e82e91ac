#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <mutex>
#include <string>
#include <vector>

#include "transport/segment.hpp"

namespace closeranks::internal {

/// Whether a communicator is broken, and why. The first fault that any rank reports stands for
/// all, so every rank names the same culprits even when the failure makes others exit.
class Health {
 public:
  Health(Segment& segment, const std::vector<int>& members, std::chrono::duration<double> timeout);

  bool broken() const { return segment_.notices.has_fault(); }
  /// What calls raise once it is broken.
  std::exception_ptr error() const;

  /// Whether the rank has died or closed the communicator.
  bool gone(int rank) const;
  std::vector<int> all_gone() const;

  void report_gone(const std::vector<int>& ranks, const char* during);
  void report_timeout(const std::vector<int>& absent, const char* during,
                      std::chrono::duration<double> waited);
  /// This rank cannot go on; `what` completes "rank N ...".
  void report_own(const std::string& what);

  std::chrono::duration<double> timeout() const { return timeout_.load(); }
  void set_timeout(std::chrono::duration<double> timeout) { timeout_ = timeout; }

  /// Names the ranks, and their ids too where those differ.
  std::string name(const std::vector<int>& ranks) const;
  std::vector<int> ids_of(std::vector<int> ranks) const;

 private:
  void report(const Fault& fault);

  Segment& segment_;
  const std::vector<int>& members_;
  std::atomic<std::chrono::duration<double>> timeout_;
  std::mutex reporting_;
};

}  // namespace closeranks::internal
