#!/bin/sh
# A busy pool and its dashboard, until Ctrl-C.
set -eu
cd "$(dirname "$0")"
. ../pool.sh

kuntur submit jobs.sub group=physics user=ana > /dev/null
kuntur submit jobs.sub group=physics user=chen > /dev/null
kuntur submit jobs.sub group=biology user=ben > /dev/null
kuntur dashboard &
dashboard=$!
trap 'kill $dashboard 2> /dev/null || true' INT TERM
wait $dashboard || wait $dashboard
