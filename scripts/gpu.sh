#!/usr/bin/env bash
# Tries the GPU path, the riskiest parts first, and then times it on a Llama-3-8B shape with random weights beside the
# stock model. A step that fails does not stop the others. Name steps to run only those; each should take a few minutes.
# It downloads nothing. The active Python needs a CUDA build of torch, inf_llm's requirements, pytest and hypothesis.
# All that it finds goes to one file, gpu-report.txt, in $OUT or in runs/. Please send us that file.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1
python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "this needs a CUDA device")' || exit

steps="kernels model 32k 128k overflow batches pieces quantized"
report=${OUT:-runs}/gpu-report.txt
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

speed() {
  python benchmark/speed.py --config "" --random-llama 32 --out "$scratch/speed.jsonl" --batch-sizes "" "$@"
}

run() {
  case $1 in
    kernels) python -m pytest -q --tb=short tests/kernels/check_results.py ;;
    model) python -m pytest -q --tb=short tests/test_cuda.py ;;
    32k) speed --lengths 4096,32768 --stock-up-to 32768 ;;
    128k) speed model.memory=full --lengths 131072 --stock-up-to 131072 ;;
    overflow) speed model.offload=true --lengths 32768 --stock-up-to 0 ;;
    batches) speed --lengths "" --batch-sizes 8 --batch-lengths 16384 ;;
    pieces) speed --lengths 65536 --stock-up-to 0 --edit ;;
    quantized) for kind in int8 int4; do speed "model.quantization=$kind" --lengths 4096 --stock-up-to 0 || return; done ;;
  esac
}

for step in "$@"; do
  [[ " $steps " == *" $step "* ]] || { echo "unknown step $step; choose from $steps" >&2 && exit 2; }
done

mkdir -p "$(dirname "$report")"
{
  git describe --always --dirty
  python -c 'from inf_llm.apps.loading.checkup import of_the_machine; print(of_the_machine())'
  python -c 'import triton; print("triton", triton.__version__)'
  nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv
} 2>&1 | tee -a "$report"

failed=""
for step in ${*:-$steps}; do
  echo "== $step" | tee -a "$report"
  run "$step" 2>&1 | tee -a "$report" || failed="$failed $step"
done
echo "Failed:${failed:- nothing}. The report is $report" | tee -a "$report"
[[ -z $failed ]]
