#!/usr/bin/env bash
# Runs lint, types and tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment ".[all]" ruff mypy import-linter pytest hypothesis peft openai
cd "$ROOT"
ruff check .
ruff format --check .
mypy
lint-imports --no-cache
pytest -q "$@"
