// Exceptions must keep their types on their way out of the shared library.
#include <closeranks/closeranks.hpp>
#include <iostream>
#include <vector>

template <class Thrown, class Call>
bool throws(Call&& call) {
  try {
    call();
  } catch (const Thrown&) {
    return true;
  }
  return false;
}

int main() try {
  closeranks::Communicator comm = closeranks::init();
  const auto share = static_cast<float>(comm.rank() + 1);
  std::vector<float> values{share, 10 * share};
  std::vector<int> integers(2);
  if (!throws<closeranks::Mismatch>([&] { comm.broadcast(values, values, comm.rank()); }) ||
      !throws<closeranks::TypeError>([&] { comm.all_reduce(values, integers); })) {
    return 1;
  }
  closeranks::Mesh mesh(comm, {.tp = comm.size()});
  mesh["tp"].all_reduce(values, values, {}, closeranks::Mode::async).wait();
  std::cout << "rank " << comm.rank() << " of " << comm.size() << ": the sum is " << values[0]
            << " " << values[1] << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
