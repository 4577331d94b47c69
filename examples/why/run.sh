#!/bin/sh
# Three jobs that wait, each for its own reason.
set -eu
cd "$(dirname "$0")"
. ../pool.sh

kuntur submit jobs.sub
wait_for_lines 3 kuntur q -af ProcId -constraint 'WaitingCode == "no-match" || WaitingCode == "not-admitted"'
kuntur why 1.0 1.1 1.2 desk
