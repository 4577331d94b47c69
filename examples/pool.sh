# Sourced by an example's run.sh, in that example's directory. It starts a pool with the pool.conf there and waits until it is
# ready. The pool uses a temporary directory, and stops when the script exits.
KUNTUR_DIR=$(mktemp -d)
export KUNTUR_DIR
kuntur pool --config pool.conf --log-level warn &
pool=$!
trap 'kill $pool; wait $pool; rm -r "$KUNTUR_DIR"' EXIT
trap 'exit 1' INT TERM

# Usage: wait_for_lines LINE_COUNT COMMAND...
wait_for_lines() {
    line_count=$1
    shift
    until [ "$("$@" 2>/dev/null | wc -l)" -eq "$line_count" ]; do
        kill -0 $pool
        sleep 0.1
    done
}

wait_for_lines 1 kuntur status -af Name
wait_for_lines 2 kuntur q -totals
