# Sourced by the other scripts. `use_environment PACKAGE...` installs the packages into .venv, at the versions of
# constraints.txt, and activates it. A second call with the same packages and pins installs nothing.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
  local python=${PYTHON:-python3} venv=$ROOT/.venv stamp
  if [ ! -x "$venv/bin/pip" ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11) and "inf_llm needs Python 3.11 or newer; set PYTHON")'
    "$python" -m venv "$venv"
  fi
  source "$venv/bin/activate"
  stamp=$venv/installed-$( (echo "$@"; cat "$ROOT/setup.py" "$ROOT/scripts/constraints.txt") | cksum | cut -d' ' -f1)
  if [ ! -e "$stamp" ]; then
    echo "Installing into $venv ..." >&2
    (cd "$ROOT" && pip install --quiet --constraint scripts/constraints.txt --editable "$@") >&2 </dev/null
    touch "$stamp"
  fi
}
