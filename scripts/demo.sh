#!/usr/bin/env bash
# Answers from a text beyond the model's trained window, edits the text, and answers again.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment .
python "$ROOT/scripts/demo.py"
