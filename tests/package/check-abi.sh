#!/bin/sh
# check-abi.sh LIB_DIR: builds the first release's C example and C tests as that release would have,
# and runs them on the libcloseranks.so.0 in LIB_DIR. It needs the repository's history.
set -eu
release=55edb1e
libraries=$(realpath "$1")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git -C "$(dirname "$0")/../.." archive $release include cmake/exports.map examples/all_reduce.c tests/c |
  tar -x -C "$scratch"
cd "$scratch"

# The linker takes only the soname and the versioned names from a library, so empty functions can
# stand for the release's.
grep -oE '\bcloseranks_[a-z_]+\(' include/closeranks/closeranks.h | sort -u |
  sed 's/.*/void &void) {}/' > names.c
cc=${CC:-cc}
$cc -shared -fPIC names.c -o libcloseranks.so -Wl,-soname,libcloseranks.so.0,--version-script=cmake/exports.map
$cc -Iinclude examples/all_reduce.c -o all_reduce -L. -lcloseranks
$cc -Iinclude tests/c/*.c -o c_tests -L. -lcloseranks

export LD_LIBRARY_PATH="$libraries" LD_BIND_NOW=1
timeout 120 ./c_tests
for rank in 0 1; do
  { RANK=$rank WORLD_SIZE=2 CLOSERANKS_JOB="$scratch" timeout 60 ./all_reduce || echo failed; } &
done | sort > printed
printf 'rank %s of 2: the sum is 3 30\n' 0 1 | diff - printed
echo "The C programs of $release run on $libraries/libcloseranks.so.0"
