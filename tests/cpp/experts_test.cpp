#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "ranks.hpp"

namespace closeranks::testing {
namespace {

constexpr std::int64_t kHidden = 20'001;
constexpr int kExperts = 5;

template <class T>
Array matrix(std::vector<T>& items, std::int64_t columns) {
  constexpr auto kItem = static_cast<std::int64_t>(sizeof(T));
  const std::array<Array::Axis, 2> axes{
      {{std::ssize(items) / columns, columns * kItem}, {columns, kItem}}};
  return {items.data(), dtype_of<T>(), axes};
}

/// Expert e multiplies by e + 1.
std::vector<float> run_experts(const Batch& batch) {
  const auto* rows = static_cast<const float*>(batch.rows().data());
  std::vector<float> outputs(rows, rows + batch.rows().count());
  std::size_t index = 0;
  for (std::size_t local = 0; local < batch.counts().size(); ++local) {
    for (std::int64_t left = batch.counts()[local] * kHidden; left > 0; --left) {
      outputs[index++] *= static_cast<float>(batch.local_experts()[local] + 1);
    }
  }
  return outputs;
}

void check_round_trip(Experts& experts, int rank, Wire wire) {
  const int tokens = 1 + 4 * rank;
  std::vector<float> x(tokens * kHidden);
  for (std::size_t index = 0; index < x.size(); ++index)
    x[index] = static_cast<float>(index + rank + 1);
  std::vector<int> ids;
  std::vector<float> weights;
  for (int token = 0; token < tokens; ++token) {
    ids.insert(ids.end(), {token % kExperts, -1, (token + 2) % kExperts});
    weights.insert(weights.end(), {0.5F, 9, 2});
  }
  const Batch batch =
      experts.dispatch(matrix(x, kHidden), matrix(ids, 3), {.wire = wire}, Mode::async);
  batch.wait();
  std::vector<float> outputs = run_experts(batch);
  std::vector<float> y(x.size());
  experts.combine(matrix(outputs, kHidden), batch, matrix(weights, 3), matrix(y, kHidden),
                  Mode::blocking, wire);
  for (std::size_t index = 0; index < x.size(); ++index) {
    const std::size_t first = 3 * (index / kHidden);
    const double expected = x[index] * (0.5 * (ids[first] + 1) + 2 * (ids[first + 2] + 1));
    ASSERT_NEAR(y[index], expected, wire == Wire::none ? 0 : expected / 7) << index;
  }
}

TEST(ExpertCalls, GiveEachTokenItsWeightedSum) {
  run_ranks({3}, [](Communicator& comm) {
    Experts experts(comm, kExperts, {.replicas = 2});
    check_round_trip(experts, comm.rank(), Wire::none);
    check_round_trip(experts, comm.rank(), Wire::e4m3);
  });
}

TEST(ExpertCalls, GoOnWithTheReplicasAfterAShrink) {
  run_ranks({3}, [](Communicator& comm) {
    Experts experts(comm, kExperts, {.replicas = 2});
    if (comm.rank() == 1) return comm.close();
    Communicator survivors = comm.shrink();
    experts.move_to(survivors);
    check_round_trip(experts, survivors.rank(), Wire::none);
    const std::size_t held = experts.local_experts().size();
    EXPECT_EQ(experts.rebalance().size(), kExperts - held);
    EXPECT_EQ(experts.placement(), std::vector<std::vector<int>>(kExperts, {0, 1}));
  });
}

TEST(PackedCalls, AreCloseToThePlainOnes) {
  run_ranks({3}, [](Communicator& comm) {
    constexpr std::size_t kPiece = 400'001;
    std::vector<float> x(3 * kPiece);
    for (std::size_t index = 0; index < x.size(); ++index)
      x[index] = static_cast<float>(index + comm.rank() + 1);
    const std::span piece = std::span(x).first(kPiece);
    using Output = std::vector<float>;
    const auto compare = [](std::size_t count, const std::function<void(Output&, Wire)>& call) {
      Output plain(count);
      Output packed(count);
      call(plain, Wire::none);
      call(packed, Wire::e4m3);
      EXPECT_TRUE(std::ranges::equal(plain, packed,
                                     [](float a, float b) { return std::abs(a - b) < a / 7; }));
    };
    const Mode mode = Mode::blocking;
    compare(x.size(), [&](Output& y, Wire wire) { comm.all_reduce(x, y, Op::avg, mode, wire); });
    compare(kPiece, [&](Output& y, Wire wire) { comm.reduce_scatter(x, y, {}, mode, wire); });
    compare(x.size(), [&](Output& y, Wire wire) { comm.all_gather(piece, y, mode, wire); });
    compare(x.size(), [&](Output& y, Wire wire) { comm.all_to_all(x, y, mode, wire); });
    compare(x.size(), [&](Output& y, Wire wire) { comm.broadcast(x, y, 1, mode, wire); });
  });
}

}  // namespace
}  // namespace closeranks::testing
