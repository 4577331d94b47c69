#!/bin/sh
# Usage: launch.sh RANKS_PER_MEMBER PROGRAM [ARGUMENT...]
# Node 0 runs MPICH's mpiexec, which prints a command for each host. Each member runs its own, so nothing needs ssh.
set -eu
ranks=$1
shift
commands=$(sed -n 's/^\(ClusterId\|QDate\|JobRunCount\) = //p' "$_CONDOR_JOB_AD" | sort | tr '\n' .)launch

run_own_command() {
    until grep -qs HYDRA_LAUNCH_END "$commands"; do sleep 0.1; done
    $(sed -n "s/^HYDRA_LAUNCH: \(.* --proxy-id $_CONDOR_PROCNO\) *$/\1/p" "$commands")
}

if [ "$_CONDOR_PROCNO" != 0 ]; then
    run_own_command
    exit
fi
run_own_command &
status=0
mpiexec.mpich -launcher manual -localhost "${KUNTUR_GANG_HOSTS%%,*}" -hosts "$KUNTUR_GANG_HOSTS" \
    -ppn "$ranks" -n $((ranks * _CONDOR_NPROCS)) -genvnone "$@" > "$commands" || status=$?
grep -v ^HYDRA_LAUNCH "$commands" || true
rm "$commands"
exit $status
