#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/serialize.hpp"

namespace closeranks::internal {

inline void require(bool condition) {
  if (!condition) std::abort();
}

/// A fuzzer's input, read as a sequence of choices. Past its end all are zero.
class Script {
 public:
  explicit Script(ByteSpan bytes) : rest_(bytes) {}

  bool over() const { return rest_.empty(); }

  ByteSpan take(std::size_t limit) {
    const ByteSpan taken = rest_.first(std::min(limit, rest_.size()));
    rest_ = rest_.subspan(taken.size());
    return taken;
  }
  ByteSpan rest() { return take(rest_.size()); }

  template <class T = std::uint8_t>
  T get() {
    T value{};
    std::ranges::copy(take(sizeof value), reinterpret_cast<std::byte*>(&value));
    return value;
  }
  int below(int limit) { return get() % limit; }
  bool flip() { return below(2) != 0; }

  /// Up to 1020 KiB, which is beyond a link's window, but seldom: large sizes are slow.
  std::size_t size() {
    const std::size_t base = get();
    const int scale = get();
    return base << (scale < 240 ? scale % 4 : scale % 8 + 5);
  }

 private:
  ByteSpan rest_;
};

void fuzz_frames(Script& script);
void fuzz_ranks(Script& script);

}  // namespace closeranks::internal
