// What the hardware allows: an all_reduce for two ranks with no check, deadline or sleep.
// Start it with `closeranks run -n 2`. The library only introduces the ranks and collects times.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <stdexcept>

#include "backend.hpp"
#include "closeranks/closeranks.hpp"
#include "shared_memory.hpp"

namespace bench {
namespace {

constexpr std::size_t kSlotCount = std::size_t{128} * 1024 / sizeof(float);
// Up to here, saving an exchange is worth summing everything twice.
constexpr std::size_t kTinyCount = 2048 / sizeof(float);

/// A message that shares its flag's cache line, and so arrives with it.
struct alignas(128) Line {
  std::atomic<std::uint64_t> step;
  std::array<float, 14> data;
};

/// What one rank publishes. The slots alternate, so that one is filled while the other is read.
struct Outbox {
  alignas(128) std::atomic<std::uint64_t> step;
  std::array<Line, 2> lines;
  alignas(4096) std::array<std::array<float, kSlotCount>, 2> slots;
};
using Shared = std::array<Outbox, 2>;

void add_to_both(float* __restrict data, float* __restrict slot, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) slot[i] = data[i] += slot[i];
}

class Floor final : public Backend {
 public:
  Floor() {
    if (comm_.size() != 2) throw std::invalid_argument("the floor needs 2 ranks");
  }

  int rank() const override { return rank_; }
  int size() const override { return 2; }

  void run(const Call& call) override {
    if (call.collective != Collective::all_reduce || call.input.data() != call.output.data()) {
      throw std::invalid_argument("the floor has only all_reduce in place");
    }
    const std::span<float> data = call.output;
    if (data.size() <= own_.lines[0].data.size()) return sum_in_line(data);
    if (data.size() <= kTinyCount) return sum_whole(data);
    for (std::size_t done = 0; done < data.size(); done += 2 * kSlotCount) {
      sum_halves(data.subspan(done, std::min(2 * kSlotCount, data.size() - done)));
    }
  }

  double largest(double value) override {
    comm_.all_reduce({&value, 1}, {&value, 1}, closeranks::Op::max);
    return value;
  }

 private:
  void exchange_flags() {
    own_.step.store(++step_, std::memory_order_release);
    while (peer_.step.load(std::memory_order_acquire) < step_) {
    }
  }

  void sum_in_line(std::span<float> data) {
    turn_ ^= 1;
    Line& mine = own_.lines[turn_];
    const Line& theirs = peer_.lines[turn_];
    std::ranges::copy(data, mine.data.data());
    mine.step.store(++step_, std::memory_order_release);
    while (theirs.step.load(std::memory_order_acquire) < step_) {
    }
    for (std::size_t i = 0; i < data.size(); ++i) data[i] += theirs.data[i];
  }

  void sum_whole(std::span<float> data) {
    turn_ ^= 1;
    std::ranges::copy(data, own_.slots[turn_].data());
    exchange_flags();
    const float* theirs = peer_.slots[turn_].data();
    for (std::size_t i = 0; i < data.size(); ++i) data[i] += theirs[i];
  }

  void sum_halves(std::span<float> data) {
    turn_ ^= 1;
    const std::array halves{data.first(data.size() / 2), data.subspan(data.size() / 2)};
    const std::span<float> mine = halves[rank_];
    const std::span<float> theirs = halves[1 - rank_];
    std::ranges::copy(theirs, own_.slots[turn_].data());
    exchange_flags();
    add_to_both(mine.data(), peer_.slots[turn_].data(), mine.size());
    exchange_flags();
    std::copy_n(own_.slots[turn_].data(), theirs.size(), theirs.data());
  }

  closeranks::Communicator comm_ = closeranks::init();
  int rank_ = comm_.rank();
  Shared& shared_ = map_shared<Shared>(*this);
  Outbox& own_ = shared_[rank_];
  Outbox& peer_ = shared_[1 - rank_];
  std::uint64_t step_ = 0;
  std::size_t turn_ = 0;
};

}  // namespace
}  // namespace bench

int main(int argc, char** argv) try {
  bench::Floor backend;
  return bench::run_benchmark(backend, argc, argv);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
