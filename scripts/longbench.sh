#!/usr/bin/env bash
# Runs all of longbench with the official prompts: scripts/longbench.sh [CONFIG] [flags of inf-llm eval]
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment ".[eval]"
config=${1:-llama-3}
inf-llm eval --config "$config" --tasks longbench --prompts official --out "runs/longbench/$(basename "$config" .yaml)" "${@:2}"
