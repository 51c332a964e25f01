#!/usr/bin/env bash
# Starts the chat demo. Arguments go to inf-llm chat.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment ".[chat,documents]"
inf-llm chat "$@"
