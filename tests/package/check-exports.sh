#!/bin/sh
# check-exports.sh LIB_DIR INCLUDE_DIR: the shared library exports all public names, and others only
# under its private version.
set -eu
export LC_ALL=C

# Mangled, so that a parameter's type cannot pass for the function's own scope.
ours='^(closeranks_|_Z(NK?|T[ISV]N)10closeranks)'
internal='^_Z[A-Z]+10closeranks8internal'

versioned=$(nm --dynamic --defined-only "$1/libcloseranks.so" | awk '$2 != "A" { print $3 }')
exported=$(echo "$versioned" | grep -v @CLOSERANKS_PRIVATE_ | cut -d@ -f1)
defined=$(nm --defined-only "$1/libcloseranks.a" | awk '$2 == "T" { print $3 }')
declared=$(grep -oE '\bcloseranks_[a-z_]+\(' "$2/closeranks/closeranks.h" | tr -d '(')
public=$(printf '%s\n' $defined $declared | grep -E "$ours" | grep -vE "$internal")

problems=$(
  echo "$exported" | grep -vE "$ours" | sed 's/^/exported, but not ours: /'
  echo "$exported" | grep -E "$internal" | sed 's/^/exported, but internal: /'
  echo "$public" | grep -vxF "$exported" | sed 's/^/public, but not exported: /'
)
echo "$problems" | c++filt
test -z "$problems"
