#!/bin/sh
# check-install.sh UV wheel|sdist|git: installs closeranks as a user would, outside the checkout and
# in a new environment. It runs with NumPy alone, and then a torch job.
set -eu
uv=$1
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unset PYTHONPATH
cd "$scratch"

case $2 in
  wheel | sdist)
    "$uv" build "--$2" --python "${PYTHON:-python3}" --out-dir dist "$root"
    source="file://$(echo "$scratch"/dist/closeranks-*)"
    ;;
  git) source="git+file://$root@$(git -C "$root" rev-parse HEAD)" ;;
  *) echo "'$2' is none of wheel, sdist and git" >&2 && exit 2 ;;
esac

"$uv" venv --quiet --python "${PYTHON:-python3}" venv
export VIRTUAL_ENV="$scratch/venv" PATH="$scratch/venv/bin:$PATH"
"$uv" pip install "closeranks @ $source"
python "$root/tests/package/inspect_install.py"
closeranks --help | grep -q 'closeranks run -n'
timeout 120 closeranks bench --max-size 4K

"$uv" pip install --quiet --constraint "$root/requirements/newest.txt" "closeranks[torch] @ $source"
cp "$root/tests/package/torch_job.py" .
timeout 600 closeranks run -n 2 torch_job.py
echo "==> The install from the $2 works"
