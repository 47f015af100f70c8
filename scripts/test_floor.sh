#!/usr/bin/env bash
# Runs the checkout on Python 3.12, PyTorch 2.11 and Triton 3.6, where the GPU tests must also run.
# Arguments go to pytest, in place of the default tests.
set -euo pipefail
cd "$(dirname "$0")/.."
floor=$PWD/.venv/floor

if ! cmp -s scripts/test_floor.sh "$floor/installed"; then
  echo "Installing into .venv/floor ..."
  if ! conda=$(type -P micromamba || type -P mamba || type -P conda); then
    echo "This takes Python 3.12 from conda-forge. Install micromamba, mamba or conda." >&2
    exit 1
  fi
  rm -rf "$floor"
  "$conda" create --quiet --yes --prefix "$floor" --override-channels --channel conda-forge \
    python=3.12 pip >/dev/null
  # torchft, the benchmarks' DiLoCo, has no build for Python 3.14, and needs OpenTelemetry < 1.46.
  "$floor/bin/python" -m pip install --quiet --no-compile --root-user-action ignore \
    'torch==2.11.*' numba av fsspec tabulate tqdm wrapt hypothesis pytest pytest-timeout \
    matplotlib scipy torchft 'opentelemetry-sdk<1.46'
  cp scripts/test_floor.sh "$floor/installed"
fi

if [ $# -eq 0 ]; then
  # Without a GPU, the tests in tests/gpu are only imported.
  set -- \
    tests/gpu \
    tests/codec/test_packet.py \
    tests/codec/test_quant.py \
    'tests/exchange/test_machines.py::test_any_topology_gives_equal_means_and_conserves_gradients[aaabb-quant-True]' \
    tests/kernels/test_triton.py::test_a_step_compiles_for_an_h100 \
    tests/local/test_local_steps.py::test_weights_match_the_reference_algorithm \
    'tests/project/test_race.py::test_methods_train_with_expected_wire_bits[torchft]' \
    tests/project/test_selftest.py::test_selftest_runs_from_a_checkout_without_pyav
fi
PYTHONPATH=$PWD exec "$floor/bin/python" -m pytest "$@"
