#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/environment.sh
install_project test

# The stand-in NVIDIA driver is built against these headers. Without them its tests are skipped.
if [ ! -d .venv/ffnvcodec/include ]; then
  if conda=$(type -P micromamba || type -P mamba || type -P conda); then
    "$conda" create --quiet --yes --prefix "$PWD/.venv/ffnvcodec" \
      --override-channels --channel conda-forge ffnvcodec-headers=13.0 >/dev/null
  fi
fi
# The last release with 1-bit optimizers, beside the current one.
if [ ! -d .venv/deepspeed-0.19.6/deepspeed ]; then
  pip install --quiet --no-deps --target .venv/deepspeed-0.19.6 deepspeed==0.19.6
fi
# A file stays with one worker, since its tests share slow fixtures.
exec pytest -n logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder "$@"
