# Sourced by the scripts beside it, which then run in the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENVS="$PWD/.venvs"

# enter_venv NAME GROUP: activates a private environment with a dependency group of pyproject.toml.
enter_venv() {
  local venv="$VENVS/$1"
  [ -x "$venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$venv"
  export VIRTUAL_ENV="$venv" PATH="$venv/bin:$PATH"
  python -m pip install --quiet 'pip>=25.1'
  python -m pip install --quiet --group "$2"
}
