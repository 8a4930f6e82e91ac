#pragma once

#include <cstdint>
#include <initializer_list>
#include <numeric>
#include <utility>
#include <vector>

namespace closeranks::internal::simulation {

/// SplitMix64. The standard distributions differ between libraries, and a seed must replay on all.
/// For the same reason no two arguments of one call may both draw.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) { state_ = next(); }

  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  template <class Integer>
  Integer below(Integer limit) {
    return static_cast<Integer>((static_cast<__uint128_t>(next()) * limit) >> 64);
  }
  template <class Integer>
  Integer between(Integer least, Integer most) {
    return least + below(most - least + 1);
  }
  bool one_in(int cases) { return below(cases) == 0; }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  std::vector<int> permutation(int size) {
    std::vector<int> order(size);
    std::iota(order.begin(), order.end(), 0);
    for (int i = 1; i < size; ++i) std::swap(order[i], order[below(i + 1)]);
    return order;
  }

 private:
  std::uint64_t state_;
};

}  // namespace closeranks::internal::simulation
