#!/bin/sh
# Two users each request the whole pool.
set -eu
cd "$(dirname "$0")"
. ../pool.sh

# User priority is past usage times this factor: lower is better.
kuntur userprio -setfactor ana 1000
kuntur userprio -setfactor ben 2000

# The jobs start on hold, so that both users' arrive at the same moment.
kuntur submit user=ana jobs.sub
kuntur submit user=ben jobs.sub
kuntur release -all

wait_for_lines 6 kuntur q -run -af ProcId
echo
kuntur userprio
