#!/usr/bin/env bash
# Installs what the checks need into .venv, then lints, type-checks and tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/pip ] || "${PYTHON:-python$(<.python-version)}" -m venv .venv
export PATH="$PWD/.venv/bin:$PATH"
echo "Installing into .venv. The first time, PyTorch makes this several GB."
pip install --quiet --editable '.[test]'

# The bindings of TensorRT 10 and 11, without their libraries: enough to check every name that we use.
bindings="$PWD/.venv/tensorrt"
for version in 10 11; do
    [ -d "$bindings$version" ] ||
        pip install --quiet --no-deps --target "$bindings$version" "tensorrt-cu13-bindings==$version.*"
done
export TRTPOOL_TEST_BINDINGS="${bindings}10:${bindings}11"

# Every check runs, so that one pass shows every failure.
failed=0
ruff check || failed=1
ruff format --check || failed=1
mypy || failed=1
pytest "$@" || failed=1
exit $failed
