#!/usr/bin/env bash
# Installs what the checks need into .venv, then lints, type-checks and tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/pip ] || "${PYTHON:-python$(<.python-version)}" -m venv .venv
export PATH="$PWD/.venv/bin:$PATH"
echo "Installing into .venv. The first time, PyTorch makes this several GB."
pip install --quiet --editable '.[test]'

# The bindings of TensorRT 10 and 11, without their libraries: enough to check every name that we use.
list_names() { # TENSORRT PYTHON
    local folder="$PWD/.venv/tensorrt$1"
    [ -d "$folder" ] || "$2" -m pip install --quiet --no-deps --target "$folder" "tensorrt-cu13-bindings==$1.*"
    "$2" scripts/list_tensorrt_names.py "$folder" >"$folder.json"
    export TRTPOOL_TEST_BINDINGS="$folder.json${TRTPOOL_TEST_BINDINGS:+:$TRTPOOL_TEST_BINDINGS}"
}
list_names 11 python
if PYENV_VERSION=3.13 python3.13 -m pip --version &>/dev/null; then
    PYENV_VERSION=3.13 list_names 10 python3.13
else
    echo "Skipping the names of TensorRT 10, whose bindings need python3.13 with pip."
fi

# Every check runs, so that one pass shows every failure.
failed=0
ruff check || failed=1
ruff format --check || failed=1
mypy || failed=1
pytest "$@" || failed=1
exit $failed
