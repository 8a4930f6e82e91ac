#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/system.hpp"
#include "base/time.hpp"
#include "runtime/recording/call_record.hpp"
#include "transport/group_id.hpp"

// What a rank and `closeranks trace` share while the job runs. None of it is stored.
namespace closeranks::internal {

/// Holds the name of the tracer's socket. Only `closeranks trace` sets it.
inline constexpr const char* kTracerVariable = "_CLOSERANKS_TRACER";
/// Raised whenever anything in this file, or CallRecord, changes.
inline constexpr std::uint64_t kTraceVersion = 1;

struct TraceEvent {
  enum class Kind : std::uint32_t {
    joined,  ///< A communicator. The body is its members, and `record.peer` this rank.
    left,
    // Each of these four starts a span.
    blocking_call,
    background_call,
    wait,   ///< For a background call.
    phase,  ///< The body is its name.
    // The body of these two is the error, if any. Only after `end` is the communicator broken.
    end,
    harmless_end,
  };

  /// A span's id is the address of an object that lives as long as the span.
  static std::uint64_t span_at(const void* object) {
    return reinterpret_cast<std::uintptr_t>(object);
  }

  Kind kind = Kind::end;
  std::uint64_t span = 0;
  GroupId group{};
  CallRecord record;
  TimePoint time;
  std::uint64_t body_bytes = 0;
};

/// Events, each followed by its body, from one process to the tracer. As it is shared memory, what
/// a process has written outlives it.
struct TraceRing {
  static constexpr std::size_t kBytes = 4 << 20;

  void put(std::uint64_t position, std::span<const std::byte> from) {
    const std::size_t first = std::min(from.size(), kBytes - position % kBytes);
    std::copy_n(from.data(), first, &bytes[position % kBytes]);
    std::copy_n(from.data() + first, from.size() - first, bytes.data());
  }
  void get(std::uint64_t position, std::span<std::byte> to) const {
    const std::size_t first = std::min(to.size(), kBytes - position % kBytes);
    std::copy_n(&bytes[position % kBytes], first, to.data());
    std::copy_n(bytes.data(), to.size() - first, to.data() + first);
  }

  alignas(kCacheLine) std::atomic<std::uint64_t> written;
  std::atomic<bool> abandoned;  ///< The tracer stopped reading, so the rank went on without it.
  alignas(kCacheLine) std::atomic<std::uint64_t> read;
  alignas(kCacheLine) std::array<std::byte, kBytes> bytes;
};

}  // namespace closeranks::internal
