# Sourced by the scripts beside it: builds .venv when its inputs have changed, and puts it on PATH.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
wanted=$({ echo "$root"; cat "$root/pyproject.toml" "$root/scripts/constraints.txt"; } | cksum)

if [[ $(cat "$venv/.installed" 2>/dev/null) != "$wanted" ]]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "error: rollout needs Python 3.11 or later. Set PYTHON to one." >&2
        exit 2
    fi
    echo "Installing into $venv. This takes a few minutes, once." >&2
    "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
        --constraint "$root/scripts/constraints.txt" --editable "$root[dev]" >&2
    echo "$wanted" >"$venv/.installed"
fi

# FlashInfer looks for ninja on PATH.
export PATH=$venv/bin:$PATH
