#!/usr/bin/env bash
# Runs all of infinitebench with the official prompts: scripts/infinitebench.sh [CONFIG] [flags of inf-llm eval]
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment ".[eval]"
config=${1:-llama-3}
inf-llm eval --config "$config" --tasks infinitebench --prompts official --out "runs/infinitebench/$(basename "$config" .yaml)" "${@:2}"
