#!/bin/sh
# check.sh CMAKE BUILD_DIR COMPILER: installs the library, builds a program against it and runs it.
set -eu
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"$1" --install "$2" --prefix "$scratch/prefix"
"$1" -S "$(dirname "$0")" -B "$scratch/build" -DCMAKE_PREFIX_PATH="$scratch/prefix" \
  -DCMAKE_CXX_COMPILER="$3"
"$1" --build "$scratch/build"

export WORLD_SIZE=2 CLOSERANKS_JOB="$scratch"
RANK=1 timeout 60 "$scratch/build/all_reduce" &
printed=$(RANK=0 timeout 60 "$scratch/build/all_reduce")
wait $!
test "$printed" = "rank 0 of 2: the sum is 3 30"
