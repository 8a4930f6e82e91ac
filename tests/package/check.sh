#!/bin/sh
# check.sh CMAKE BUILD_DIR CXX CC: installs the libraries, builds C and C++ programs against them
# with CMake and pkg-config, and runs each on 4 ranks.
set -eu
here=$(dirname "$0")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export CXX="$3" CC="$4"

run_on_four_ranks() {
  for rank in 0 1 2 3; do
    { RANK=$rank WORLD_SIZE=4 CLOSERANKS_JOB="$1" timeout 60 "$1" || echo "$1 failed"; } &
  done | sort > "$scratch/printed"
  printf 'rank %s of 4: the sum is 10 100\n' 0 1 2 3 | diff - "$scratch/printed"
}

"$1" --install "$2" --prefix "$scratch/prefix" --component library
shared=$(find "$scratch/prefix" -name libcloseranks.so)
libraries=$(dirname "$shared")
"$here/check-exports.sh" "$libraries" "$scratch/prefix/include"

for project in . c; do
  "$1" -S "$here/$project" -B "$scratch/cmake/$project" -DCMAKE_PREFIX_PATH="$scratch/prefix"
  "$1" --build "$scratch/cmake/$project"
  run_on_four_ranks "$scratch/cmake/$project/all_reduce"
done
run_on_four_ranks "$scratch/cmake/shared_user"

export PKG_CONFIG_PATH="$libraries/pkgconfig"
example="$here/../../examples/all_reduce.c"
"$CC" "$example" -o "$scratch/dynamic" $(pkg-config --cflags --libs closeranks) -Wl,-rpath,"$libraries"
readelf -d "$scratch/dynamic" | grep 'NEEDED.*\[libcloseranks\.so\.0\]'
run_on_four_ranks "$scratch/dynamic"

rm "$shared"*
"$CC" "$example" -o "$scratch/static" $(pkg-config --cflags --libs --static closeranks)
run_on_four_ranks "$scratch/static"
