#!/usr/bin/env bash
# On a GPU machine: installs fusednorm into a scratch folder in three ways (compiled by pip from a
# git URL, from a wheel, and left to compile at first use), and runs the tests on each from outside
# the checkout.
#
# Usage: scripts/check_install.sh [PYTEST ARGUMENTS]
#   PYTHON          has torch and the `test` extra (default: python3)
#   WAYS            "git wheel jit" by default
#   WHEEL           one that `make wheel` has built, perhaps elsewhere; by default it is built here
#   CHECK_DIR       keeps the builds here for later runs; the default is a temporary folder
#   PIP_FIND_LINKS  for a machine with no network: a folder with wheels of setuptools and ninja
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
read -ra ways <<<"${WAYS:-git wheel jit}"
wheel=${WHEEL:+$(realpath "$WHEEL")}
if [ -n "${CHECK_DIR:-}" ]; then
  scratch=$(realpath -m "$CHECK_DIR")
else
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
fi
export FUSEDNORM_STRICT=1 OMP_NUM_THREADS=1
if compgen -G "${PIP_FIND_LINKS:-/nonexistent}/setuptools-*.whl" >/dev/null; then
  PIP_FIND_LINKS=$(realpath "$PIP_FIND_LINKS")
  export PIP_FIND_LINKS PIP_NO_INDEX=1
fi

# copy FOLDER NAME...: times are kept, so that unchanged sources are not compiled again.
copy() {
  mkdir -p "$1"
  (cd "$1" && rm -rf "${@:2}")
  tar -C "$root" -c --exclude='_C.*' --exclude=__pycache__ "${@:2}" | tar -C "$1" -x
}

# as_user WAY ARGUMENT...: Python, where the only fusednorm in sight is that way's.
as_user() (
  cd "$scratch/$1/run"
  export PYTHONPATH=$scratch/$1/site${PYTHONPATH:+:$PYTHONPATH}
  TORCH_EXTENSIONS_DIR=$scratch/$1/cache "$python" "${@:2}"
)

build() {
  local folder=$scratch/$1 skip=0 expected=prebuilt target=.
  if [ "$1" = jit ]; then skip=1 expected=JIT; fi
  # Times alone cannot be trusted to show a change: the checkout may come from another machine.
  diff -rq "$root/csrc" "$folder/source/csrc" >/dev/null 2>&1 || rm -rf "$folder/source"
  copy "$folder/source" csrc fusednorm setup.py pyproject.toml MANIFEST.in README.md Makefile scripts
  copy "$folder/run" tests benchmarks examples scripts docs pyproject.toml README.md
  rm -rf "$folder/site"
  cd "$folder/source"
  if [ "$1" = git ]; then
    rm -rf .git && git init -q && git add -A
    git -c user.name=check -c user.email=check@localhost commit -qm "The working tree"
    target=git+file://$PWD
  elif [ "$1" = wheel ]; then
    [ -n "$wheel" ] || { rm -rf dist && make wheel PYTHON="$python"; }
    target=${wheel:-$(echo dist/*.whl)}
  fi
  FUSEDNORM_SKIP_BUILD=$skip "$python" -m pip install --no-deps --target "$folder/site" "$target"
  as_user "$1" -m fusednorm | tee "$folder/diagnosis"
  grep -q "^kernels  *$expected ($folder/" "$folder/diagnosis" ||
    { echo "Expected $expected kernels from $folder"; return 1; }
}

builds=()
for way in "${ways[@]}"; do
  [[ $way =~ ^(git|wheel|jit)$ ]] || { echo "WAYS takes git, wheel and jit, not $way" >&2; exit 2; }
done
for way in "${ways[@]}"; do
  mkdir -p "$scratch/$way"
  build "$way" >"$scratch/$way/build.log" 2>&1 &
  builds+=($!)
done
echo "Building (${ways[*]}) in $scratch"

# One after the other, because the largest tests take much of the GPU's memory.
failed=
for index in "${!ways[@]}"; do
  way=${ways[index]}
  if wait "${builds[index]}"; then
    echo "== $way: installed after $SECONDS s"
    cat "$scratch/$way/diagnosis"
    as_user "$way" -m pytest -q -n auto --maxprocesses 12 --dist worksteal "$@" || failed+=" $way"
  else
    echo "== $way: the installation failed"
    tail -n 60 "$scratch/$way/build.log"
    failed+=" $way"
  fi
done
if [ -n "$failed" ]; then
  echo "== FAILED:$failed"
  exit 1
fi
echo "== passed (${ways[*]}) in $SECONDS s"
