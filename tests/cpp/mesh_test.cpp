#include "closeranks/mesh.hpp"

#include "ranks.hpp"

namespace closeranks::testing {
namespace {

using Groups = std::vector<std::vector<int>>;

/// A bit for each member of `group`, as an all_reduce finds them.
int bits_of(Communicator& group) {
  std::vector<int> bits{1 << group.members()[group.rank()]};
  group.all_reduce(bits, bits);
  return bits[0];
}

TEST(Mesh, FormsTheGroupsOfBothGrids) {
  run_ranks({4}, [](Communicator& comm) {
    Mesh mesh(comm, {.tp = 2, .ep = 4, .etp = 1});
    EXPECT_EQ(mesh.groups("dp"), (Groups{{0, 2}, {1, 3}}));
    EXPECT_EQ(bits_of(mesh["tp"]), comm.rank() < 2 ? 0b0011 : 0b1100);
    EXPECT_EQ(bits_of(mesh["dp"]), comm.rank() % 2 == 0 ? 0b0101 : 0b1010);
    EXPECT_EQ(bits_of(mesh["ep"]), 0b1111);
    EXPECT_EQ(&mesh["ep"], &mesh["dp-tp"]);
    expect_error<std::invalid_argument>("no axis 'tp-ep'", [&] { mesh["tp-ep"]; });
    mesh.close();
    expect_error<Error>("closed", [&] { bits_of(mesh["ep"]); });
    EXPECT_EQ(bits_of(comm), 0b1111);
  });
}

TEST(Mesh, ABadShapeTakesItsTurn) {
  run_ranks({2}, [](Communicator& comm) {
    if (comm.rank() == 1) {
      expect_error<std::invalid_argument>("2 / (3 * 1 * 1)", [&] { Mesh mesh(comm, {.tp = 3}); });
    } else {
      const auto at_fault = expect_error<Mismatch>("tp: rank 0 passed 2; rank 1 passed 3",
                                                   [&] { Mesh mesh(comm, {.tp = 2}); });
      EXPECT_EQ(at_fault, std::vector{1});
    }
    EXPECT_EQ(bits_of(comm), 0b11);
  });
}

TEST(Mesh, IsReplacedAfterShrink) {
  run_ranks({4}, [](Communicator& comm) {
    Mesh mesh(comm, {.tp = 2});
    if (comm.rank() == 1 || comm.rank() == 2) {
      expect_error<Evicted>("", [&] { comm.shrink({1, 2}); });
      return;
    }
    comm = comm.shrink({1, 2});
    mesh = Mesh(comm, mesh.shape());
    EXPECT_EQ(bits_of(mesh["tp"]), 0b1001);
    EXPECT_EQ(mesh["dp"].size(), 1);
  });
}

}  // namespace
}  // namespace closeranks::testing
