#!/usr/bin/env bash
# Runs lint, types and tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
checkers=(ruff mypy import-linter pytest pytest-xdist hypothesis)
oracles=(openai anthropic mistral-common torchao python-docx python-pptx odfpy xlwt)
use_environment ".[all,harness]" "${checkers[@]}" "${oracles[@]}"
cd "$ROOT"
ruff check .
ruff format --check .
mypy
lint-imports --no-cache
OMP_NUM_THREADS=1 pytest -q --numprocesses logical --maxprocesses 4 "$@"
