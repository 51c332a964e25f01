#!/usr/bin/env bash
# Runs the GPU tests, then the benchmark on a Llama-3-8B shape with random weights, beside the stock model's flash
# attention. Name steps to run only those; each is meant to take under 10 minutes, and all of them under 30.
# It downloads nothing: it uses the active Python, which needs a CUDA build of torch, inf_llm's other requirements,
# pytest and hypothesis. Records go to $OUT/gpu.jsonl, or to runs/.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD HF_HUB_OFFLINE=1
python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "this needs a CUDA device")'

speed() {
  python benchmark/speed.py --config "" --random-llama 32 --out "${OUT:-runs}/gpu.jsonl" "$@"
}

for step in ${*:-tests 32k 128k batches quantized}; do
  case $step in
    tests) python -m pytest -q tests/kernels/check_results.py tests/test_cuda.py ;;
    32k) speed --lengths 4096,32768 --stock-up-to 32768 --batch-sizes "" ;;
    128k) speed --lengths 131072 --stock-up-to 131072 --batch-sizes "" ;;
    batches) speed --lengths "" --batch-sizes 8 --batch-lengths 16384 ;;
    quantized) for kind in int8 int4; do speed "model.quantization=$kind" --lengths 4096 --stock-up-to 0 --batch-sizes ""; done ;;
    *) echo "unknown step $step; choose from tests, 32k, 128k, batches, quantized" >&2 && exit 2 ;;
  esac
done
