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
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile \
        --constraint "$root/scripts/constraints.txt" --editable "$root[dev]" >&2
    # pip would compile on one core. It too passes over the files that packages ship as templates.
    "$venv/bin/python" -W ignore -m compileall -qq -j 0 "$venv/lib" || true
    echo "$wanted" >"$venv/.installed"
fi

# FlashInfer looks for ninja on PATH.
export PATH=$venv/bin:$PATH

# A trainer's environment lies over .venv and holds only what differs, so torch is installed once.
use_trainer_environment() {
    local overlay=$root/.venvs/$1 requirements=$root/scripts/trainers/$1.txt
    local stamp="$wanted $(cksum <"$requirements")"
    local find_packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    if [[ $(cat "$overlay/.installed" 2>/dev/null) != "$stamp" ]]; then
        echo "Installing into $overlay." >&2
        "$venv/bin/python" -m venv --clear --without-pip "$overlay"
        "$venv/bin/python" -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
            >"$("$overlay/bin/python" -c "$find_packages")/base.pth"
        "$overlay/bin/python" -m pip install --quiet --disable-pip-version-check --requirement "$requirements" >&2
        echo "$stamp" >"$overlay/.installed"
    fi
    export PATH=$overlay/bin:$PATH
}
