#include "transport/net/flow.hpp"

#include <algorithm>

namespace closeranks::internal {

void Flow::expect(const Region& region) {
  if (region.bytes() == 0) return;
  expected += region.bytes();
  receiving.push_back(region);
  accept(std::exchange(early, {}));
}

void Flow::accept(ByteSpan bytes) {
  if (abandoned) return;
  while (!bytes.empty() && !receiving.empty()) {
    const std::size_t count = std::min(bytes.size(), receiving.front().bytes());
    receiving.front().write(0, count, bytes.data());
    filled(count);
    bytes = bytes.subspan(count);
  }
  append(early, bytes);
}

std::span<std::byte> Flow::next_room() const {
  if (receiving.empty() || !receiving.front().contiguous()) return {};
  return {receiving.front().at(0), receiving.front().bytes()};
}

void Flow::filled(std::size_t bytes) {
  Region& region = receiving.front();
  region = region.range(bytes, region.bytes() - bytes);
  if (region.bytes() == 0) receiving.pop_front();
  received += bytes;
  note_event();
}

void Flow::abandon() {
  abandoned = true;
  sending.clear();
  receiving.clear();
  inbox.clear();
  early = Bytes();
}

}  // namespace closeranks::internal
