#!/usr/bin/env bash
# Answers a short prompt and one beyond the model's trained window, in one batch.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment .
python "$ROOT/scripts/demo.py"
