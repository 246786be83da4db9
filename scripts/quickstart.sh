#!/usr/bin/env bash
# Installs trtpool into .venv and runs quickstart.py. An argument is the question to ask.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/pip ] || "${PYTHON:-python$(<.python-version)}" -m venv .venv
echo "Installing into .venv"
.venv/bin/pip install --quiet --editable '.[quickstart]'
export HF_HUB_ETAG_TIMEOUT=300 # Seconds. An inherited value of over 24 days crashes the download.
exec .venv/bin/python scripts/quickstart.py "$@"
