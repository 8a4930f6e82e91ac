#pragma once

#include <bit>
#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/copy.hpp"
#include "base/pool_allocator.hpp"
#include "closeranks/errors.hpp"

// Values cross between hosts as they lie in memory.
static_assert(std::endian::native == std::endian::little);

namespace closeranks::internal {

using Bytes = std::vector<std::byte, PoolAllocator<std::byte>>;
using ByteSpan = std::span<const std::byte>;

/// Returns where the new bytes start. They have no defined value.
inline std::byte* extend(Bytes& bytes, std::size_t more) {
  bytes.resize(bytes.size() + more);
  return bytes.data() + bytes.size() - more;
}

inline void append(Bytes& bytes, ByteSpan more) {
  if (!more.empty()) copy_bytes(extend(bytes, more.size()), more.data(), more.size());
}

template <class T>
requires std::has_unique_object_representations_v<T>
void put(Bytes& bytes, const T& value) {
  std::memcpy(extend(bytes, sizeof value), &value, sizeof value);
}

/// The length, then the items.
template <class Range>
void put_list(Bytes& bytes, const Range& items) {
  const auto raw = std::as_bytes(std::span(items));
  put<std::uint64_t>(bytes, raw.size());
  append(bytes, raw);
}

inline std::string_view as_text(ByteSpan bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// Reads what put() and put_list() wrote. Throws closeranks::Error rather than pass the end.
class Reader {
 public:
  explicit Reader(ByteSpan bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  ByteSpan rest() const { return rest_; }

  ByteSpan take(std::size_t count) {
    if (count > rest_.size()) throw Error("a peer sent a malformed message");
    const ByteSpan taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }

  template <class T>
  T get() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  ByteSpan take_list() { return take(get<std::uint64_t>()); }

  template <class T>
  std::vector<T> get_list() {
    std::vector<T> items;
    for (Reader list(take_list()); !list.empty();) items.push_back(list.get<T>());
    return items;
  }

 private:
  ByteSpan rest_;
};

}  // namespace closeranks::internal
