#!/usr/bin/env bash
# Runs the GPU tests, then the benchmark on a Llama-3-8B shape with random weights. Downloads nothing: it uses the
# active Python, which needs a CUDA build of torch, transformers, accelerate, pytest and hypothesis.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD HF_HUB_OFFLINE=1
# A cache of its own, so that the first case pays for a calibration.
INF_LLM_CACHE=$(mktemp -d)
export INF_LLM_CACHE
trap 'rm -r "$INF_LLM_CACHE"' EXIT
python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "this needs a CUDA device")'
python -m pytest -q tests/kernels/check_results.py tests/test_cuda.py
python benchmark/speed.py --config "" --random-llama 32 --lengths 4096,32768,131072 --stock-up-to 131072 \
  --batch-sizes 8 --batch-lengths 4096,16384 --out "${1:-runs/gpu.jsonl}"
