#!/bin/sh
# Builds C and C++ programs against the Python package whose `closeranks` is on the PATH, and runs
# each on 2 ranks.
set -eu
here=$(dirname "$0")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

run_on_two_ranks() {
  readelf -d "$1" | grep -q 'NEEDED.*\[libcloseranks\.so\.0\]'
  timeout 60 closeranks run -n 2 "$1" | sort > "$scratch/printed"
  printf 'rank %s of 2: the sum is 3 30\n' 0 1 | diff - "$scratch/printed"
}

flags=$(PKG_CONFIG_PATH=$(closeranks paths pkgconfig) pkg-config --cflags --libs closeranks)
${CC:-cc} "$here/../../examples/all_reduce.c" -o "$scratch/c" $flags
run_on_two_ranks "$scratch/c"
${CXX:-c++} -std=c++20 "$here/shared_user.cpp" -o "$scratch/cpp" $flags
run_on_two_ranks "$scratch/cpp"

cmake -S "$here/c" -B "$scratch/cmake" -DCMAKE_PREFIX_PATH="$(closeranks paths prefix)"
cmake --build "$scratch/cmake"
run_on_two_ranks "$scratch/cmake/all_reduce"
