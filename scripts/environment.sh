# Sourced from the project's root: activates .venv, making it first if need be.

if [ ! -x .venv/bin/python ]; then
  "${PYTHON:-python3}" -m venv .venv
fi
. .venv/bin/activate

# install_project EXTRAS: skipped when the same extras were installed from this pyproject.toml.
install_project() {
  local stamp=".venv/installed-$1"
  if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing into .venv ..."
    # Most installed modules are never imported, so Python compiles the rest if it may keep them.
    pip install --quiet --no-compile ${PYTHONDONTWRITEBYTECODE:+--compile} --editable ".${1:+[$1]}"
    cp pyproject.toml "$stamp"
  fi
}
