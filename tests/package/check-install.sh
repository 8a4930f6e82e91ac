#!/bin/sh
# check-install.sh UV wheel|sdist|git PYTHON: installs closeranks as a user would, outside the
# checkout and in a new environment. It runs with NumPy alone, then a torch job, and then C programs.
set -eu
uv=$1
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
cd "$scratch"

"$uv" venv --quiet --python "$3" venv
export VIRTUAL_ENV="$scratch/venv"
with_compilers="$scratch/venv/bin:$PATH"
path=$with_compilers

case $2 in
  wheel)
    path="$scratch/venv/bin"
    "$uv" pip install numpy
    PATH=$path "$uv" pip install --no-index --find-links "$root/dist" --no-cache closeranks
    ;;
  sdist)
    "$uv" build --sdist --python "$3" --out-dir dist "$root"
    "$uv" pip install dist/closeranks-*
    ;;
  git) "$uv" pip install "closeranks @ git+file://$root@$(git -C "$root" rev-parse HEAD)" ;;
  *) echo "'$2' is none of wheel, sdist and git" >&2 && exit 2 ;;
esac

run() { timeout 600 env PATH="$path" "$@"; }
run python "$root/tests/package/inspect_install.py"
run closeranks --help | grep -q 'closeranks run -n'
timeout 120 env PATH="$path" closeranks bench --max-size 4K

run "$uv" pip install --quiet --constraint "$root/requirements/newest.txt" 'closeranks[torch]'
cp "$root/tests/package/torch_job.py" .
run closeranks run -n 2 torch_job.py

PATH=$with_compilers "$root/tests/package/check-wheel-users.sh"
echo "==> The install from the $2 works on $(run python --version)"
