#!/bin/sh
# Makes the virtual environment $1, with the best Python and the right JAX for this machine. $2 names further extras.
# PYTHON, EXTRAS (in place of JAX's, such as cuda12) and INSTALLER (such as "uv pip") override.
set -eu
venv=$1

suits() { "$1" -c "import ensurepip, sys; sys.exit(sys.version_info < (3, $2))" 2>/dev/null; }

find_python() {
    # The GPU kernels need 3.12; the rest runs on 3.11. A pyenv shim fails unless its version is active.
    for minimum in 12 11; do
        for python in python3 python3.12 python3.13 python3.14 python3.11 \
            "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[1-9]*/bin/python3; do
            if suits "$python" "$minimum"; then
                echo "$python"
                return
            fi
        done
    done
    echo "oxjax needs Python 3.11 or later with its venv module (on Debian and Ubuntu: python3-venv)." >&2
    exit 1
}

find_extras() {
    # CUDA 13 needs driver 580 and compute capability 7.5.
    nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | awk -F ', *' '
        /^[0-9]/ { gpus++; if ($1 + 0 < 580 || $2 + 0 < 7.5) old++ }
        END { if (gpus) print old ? "cuda12" : "cuda13" }'
}

python=${PYTHON:-$(find_python)}
extras=${EXTRAS:-$(find_extras)},${2:-}
extras=${extras#,}
extras=${extras%,}
[ -x "$venv/bin/python" ] || "$python" -m venv "$venv"
echo "Installing oxjax${extras:+[$extras]} into $venv, on $("$venv/bin/python" --version)" >&2
if [ -n "${INSTALLER:-}" ]; then
    VIRTUAL_ENV=$venv $INSTALLER install --quiet --editable ".${extras:+[$extras]}"
else
    "$venv/bin/python" -m pip install --quiet --editable ".${extras:+[$extras]}"
fi
