#!/bin/sh
# A pool with two startds runs an MPI program. The pool uses a temporary directory, and stops when this script exits.
set -eu
directory=$(mktemp -d)
daemons=
trap 'kill $daemons; wait; rm -r "$directory"' EXIT
trap 'exit 1' INT TERM
cp "$(dirname "$0")"/* "$directory"
cd "$directory"
export KUNTUR_DIR="$directory/pool" KUNTUR_LOG=warn

start_daemon() {
    kuntur "$@" &
    daemons="$! $daemons"
}

# Usage: wait_for_lines LINE_COUNT COMMAND...
wait_for_lines() {
    line_count=$1
    shift
    until [ "$("$@" 2>/dev/null | wc -l)" -eq "$line_count" ]; do
        kill -0 $daemons
        sleep 0.1
    done
}

for host in 127.0.0.1 127.0.0.2; do
    { cat pool.conf; echo "FULL_HOSTNAME = $host"; } > $host.conf
done
start_daemon pool --config 127.0.0.1.conf
wait_for_lines 2 kuntur q -totals
start_daemon startd --config 127.0.0.2.conf
wait_for_lines 2 kuntur status -af Name

mpicc.mpich -o pi pi.c
kuntur run pi.sub
