#pragma once

#include <cstddef>
#include <map>
#include <vector>

namespace closeranks::internal {

/// A number for each of the keys from 0 to `keys` - 1, which starts as zero. Its cost depends on
/// the number of `uses`, however many keys there are.
class Counters {
 public:
  Counters(std::size_t keys, std::size_t uses) : dense_(keys <= 32 * uses + 256 ? keys : 0) {}

  std::size_t& operator[](int key) { return dense_.empty() ? sparse_[key] : dense_[key]; }

  /// Calls visit(key, number) for those that are not zero, in order.
  template <class Visit>
  void for_each(Visit&& visit) {
    for (int key = 0; key < std::ssize(dense_); ++key) {
      if (dense_[key] != 0) visit(key, dense_[key]);
    }
    for (auto& [key, number] : sparse_) {
      if (number != 0) visit(key, number);
    }
  }

 private:
  std::vector<std::size_t> dense_;
  std::map<int, std::size_t> sparse_;
};

}  // namespace closeranks::internal
