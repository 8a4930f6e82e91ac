#include "base/region.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <vector>

namespace closeranks::internal {
namespace {

using Axes = std::vector<Array::Axis>;

void list_offsets(const Axes& axes, std::size_t dim, std::int64_t at, std::size_t item_size,
                  std::vector<std::int64_t>& offsets) {
  if (dim == axes.size()) {
    for (std::size_t byte = 0; byte < item_size; ++byte) offsets.push_back(at + byte);
    return;
  }
  for (std::int64_t index = 0; index < axes[dim].extent; ++index) {
    list_offsets(axes, dim + 1, at + index * axes[dim].stride, item_size, offsets);
  }
}

TEST(Region, ReadsAndWritesAnyRangeOfAnyLayout) {
  std::mt19937 random(7);
  const auto below = [&](std::size_t limit) { return static_cast<std::int64_t>(random() % limit); };
  for (int round = 0; round < 2000; ++round) {
    const std::size_t item_size = std::array{1, 2, 3, 4, 8, 12}[below(6)];
    Axes axes(1 + below(5));
    auto span = static_cast<std::int64_t>(item_size);
    for (std::size_t inner = axes.size(); inner-- > 0;) {
      span *= below(3) == 0 ? 2 : 1;
      axes[inner] = {1 + below(4), below(4) == 0 ? -span : span};
      span *= axes[inner].extent;
    }
    if (below(3) == 0) std::shuffle(axes.begin(), axes.end(), random);
    std::vector<std::byte> memory(2 * span);
    for (std::byte& byte : memory) byte = static_cast<std::byte>(random());

    const Array array(memory.data() + span, DType::opaque, axes, item_size);
    const auto dim = static_cast<int>(below(axes.size()));
    const std::int64_t start = below(axes[dim].extent);
    axes[dim].extent -= start;
    const Region region(array, dim, start, axes[dim].extent);
    EXPECT_FALSE(region.may_overlap_itself());
    std::vector<std::int64_t> offsets;
    list_offsets(axes, 0, span + start * axes[dim].stride, item_size, offsets);
    ASSERT_EQ(region.bytes(), offsets.size());

    const std::size_t first = below(offsets.size());
    std::vector<std::byte> packed(below(offsets.size() - first + 1));
    region.read(first, packed.size(), packed.data());
    std::vector<std::byte> expected = memory;
    for (std::size_t index = 0; index < packed.size(); ++index) {
      ASSERT_EQ(packed[index], memory[offsets[first + index]]) << "round " << round;
      expected[offsets[first + index]] = packed[index] = ~packed[index];
    }
    region.write(first, packed.size(), packed.data());
    ASSERT_EQ(memory, expected) << "round " << round;
  }
}

TEST(Region, FlipsSignsInAnyRange) {
  constexpr std::size_t kBytes = 8 * 1100;
  std::vector<float> values(kBytes / sizeof(float));
  std::iota(values.begin(), values.end(), 1.0F);
  std::vector<float> conjugates = values;
  for (std::size_t index = 1; index < values.size(); index += 2) conjugates[index] *= -1;
  for (const std::size_t cut : {0, 3, 7, 8, 4099, 8799}) {
    std::vector<float> memory(values.size());
    const Array plain(memory.data(), kBytes / 8, DType::complex64);
    const Array view = Region::with_flipped_signs(plain, 1 << 7);
    const Region region(view);
    EXPECT_FALSE(region.same_as(Region(plain)));
    const auto* from = reinterpret_cast<const std::byte*>(values.data());
    region.write(0, cut, from);
    region.range(cut, kBytes).write(0, kBytes - cut, from + cut);
    EXPECT_EQ(memory, conjugates) << cut;
    std::vector<float> again(values.size());
    auto* to = reinterpret_cast<std::byte*>(again.data());
    region.read(0, cut, to);
    region.read(cut, kBytes - cut, to + cut);
    EXPECT_EQ(again, values) << cut;
  }
}

TEST(Region, SeesOverlap) {
  std::vector<int> memory(12);
  const Array low(memory.data(), 6);
  const Array middle(memory.data() + 5, 2);
  const Array high(memory.data() + 6, 6);
  const Array backwards(memory.data() + 8, DType::int32, {{{4, -4}}});
  const Array expanded(memory.data(), DType::int32, {{{3, 0}, {4, 4}}});
  EXPECT_TRUE(Region(low).may_overlap(Region(middle)));
  EXPECT_FALSE(Region(low).may_overlap(Region(high)));
  EXPECT_TRUE(Region(low).may_overlap(Region(backwards)));
  EXPECT_TRUE(Region(expanded).may_overlap_itself());
}

}  // namespace
}  // namespace closeranks::internal
