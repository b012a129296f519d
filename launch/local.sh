#!/usr/bin/env bash
# One run as N processes on this machine, each with one GPU if there are any:
#     launch/local.sh 2 nano --data "my texts/"
# OXJAX names the program, if it is not the `oxjax` on PATH.
set -euo pipefail
if [ $# -lt 2 ]; then
    echo "usage: $0 N CONFIG [flags of oxjax train]" >&2
    exit 2
fi
exec "${OXJAX:-oxjax}" train --num-processes "$@"
