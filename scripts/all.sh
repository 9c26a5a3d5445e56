#!/usr/bin/env bash
# The tests and every study, on the devices that JAX sees. Output goes to results/.
# For an NVIDIA GPU: pip install -e ".[dev]" "jax[cuda12]" && scripts/all.sh
set -uo pipefail
cd "$(dirname "$0")/.."
mkdir -p results
export XLA_PYTHON_CLIENT_PREALLOCATE=false # Several processes share the device.
failed=0

run() {
    "${@:2}" 2>&1 | tee "results/$1.txt" || failed=1
}

run devices python -c "import jax; print(jax.__version__, [d.device_kind for d in jax.devices()])"
run gpu python scripts/gpu.py
run tests pytest -n 2 -m ""
for study in tables paper_table speed scaling widths ablations constants scales verdicts planning plants peers; do
    run "$study" python "scripts/$study.py"
done
exit "$failed"
