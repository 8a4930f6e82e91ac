// closeranks run -n 2 ./all_reduce

#include <closeranks/closeranks.hpp>
#include <iostream>
#include <vector>

int main() try {
  closeranks::Communicator comm = closeranks::init();
  const auto share = static_cast<float>(comm.rank() + 1);
  std::vector<float> values{share, 10 * share};
  comm.all_reduce(values, values);
  std::cout << "rank " << comm.rank() << " of " << comm.size() << ": the sum is " << values[0]
            << " " << values[1] << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
