#!/bin/sh
# Three classes of job compete for one core.
set -eu
cd "$(dirname "$0")"
. ../pool.sh

kuntur submit job.sub
wait_for_lines 1 kuntur q 1 -constraint 'NumJobStarts > 0' -af ProcId

kuntur submit priority_class=patient job.sub
sleep 1 # Long enough for it to evict the first job, if it could.

kuntur submit priority_class=urgent job.sub
wait_for_lines 1 kuntur q 3 -constraint 'NumJobStarts > 0' -af ProcId

kuntur submit priority_class=urgent job.sub 2>&1 || true
echo
kuntur q -af:jh PriorityClass PriorityClassValue NumJobStarts NumVacates
