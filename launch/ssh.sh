#!/usr/bin/env bash
# One run as a process on each of several hosts, which see this folder and `oxjax` at the same paths:
#     launch/ssh.sh gpu1,gpu2 nano --data "my texts/"
# The hosts may also be a file, with one on each line. Ctrl-C, SIGTERM or a lost connection saves and stops the run.
#     OXJAX              the program, if it is not the `oxjax` on this machine's PATH
#     OXJAX_COORDINATOR  HOST:PORT at which the others reach the first host (default: its name here, and 29400)
#     OXJAX_SSH_CONFIG   a file for `ssh -F`
set -euo pipefail
if [ $# -lt 2 ]; then
    echo "usage: $0 HOST,HOST,... CONFIG [flags of oxjax train]" >&2
    exit 2
fi
if [ -f "$1" ]; then names=$(sed -e $'1s/^\xef\xbb\xbf//' -e 's/#.*//' "$1"); else names=$1; fi
read -ra hosts <<<"$(tr ',\r\n' '   ' <<<"$names")"
if [ ${#hosts[@]} -eq 0 ]; then
    echo "$0: $1 names no host" >&2
    exit 2
fi
shift
program=${OXJAX:-$(command -v oxjax || echo oxjax)}
coordinator=${OXJAX_COORDINATOR:-${hosts[0]#*@}:29400}

quoted() { # ssh joins its arguments for a shell to split again.
    local word escape="'\\''"
    for word; do printf "'%s' " "${word//\'/$escape}"; done
}
# ssh passes on no signal, so the end of standard input stands for one.
# shellcheck disable=SC2016
remote='cd "$1" || exit 2; shift; exec 3<&0
env "$@" </dev/null & run=$!
(read -r _ <&3; kill -TERM $run) >/dev/null 2>&1 & watcher=$!
wait $run; status=$?; kill $watcher 2>/dev/null; exit $status'

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
mkfifo "$scratch/input"
exec 3<>"$scratch/input"
exec 4<"$scratch/input"
trap 'exec 3>&-' INT TERM HUP
pids=()
for rank in "${!hosts[@]}"; do
    command=$(quoted sh -c "$remote" sh "$PWD" "OXJAX_COORDINATOR=$coordinator" "OXJAX_NUM_PROCESSES=${#hosts[@]}" \
        "OXJAX_PROCESS_ID=$rank" "$program" train "$@")
    (
        trap '' INT TERM HUP # It must stay to report how the run ends.
        exec ssh ${OXJAX_SSH_CONFIG:+-F "$OXJAX_SSH_CONFIG"} -T -o BatchMode=yes -o ServerAliveInterval=15 \
            -- "${hosts[rank]}" "$command"
    ) <&4 3>&- 4<&- &
    pids+=($!)
done

status=0
while [ ${#pids[@]} -gt 0 ]; do
    sleep 0.2 3>&- || true
    for rank in "${!pids[@]}"; do
        kill -0 "${pids[rank]}" 2>/dev/null && continue
        wait "${pids[rank]}" || {
            failure=$?
            [ $status -ne 0 ] || echo "$0: process $rank on ${hosts[rank]} ended with status $failure" >&2
            status=$((status ? status : failure))
            exec 3>&-
        }
        unset 'pids[rank]'
    done
done
exit $status
