#!/bin/sh
# The job of the fault test: job.sh AUDIT_DIRECTORY NAME SECONDS [CAP:SIZE]...
#
# While it runs, it holds a lock for each cap that it counts against. The kernel frees a lock however its
# holder exits, so if all locks of a cap are taken, the cap has been exceeded.
audit_directory=$1 name=$2 seconds=$3
shift 3
umask 0

get_attribute() { sed -n "s/^$1 = \"\{0,1\}\([^\"]*\)\"\{0,1\}$/\1/p" "$2"; }

# acquire_lock DESCRIPTOR CAP:SIZE
acquire_lock() {
    index=0
    while [ $((index += 1)) -le "${2#*:}" ]; do
        eval "exec $1>> \"\$audit_directory/locks/${2%:*}.$index\""
        flock -n "$1" && return
    done
    echo "$name exceeded $2" >> "$audit_directory/violations"
}

machine=$(get_attribute Machine "$_CONDOR_MACHINE_AD"):$(get_attribute TotalCpus "$_CONDOR_MACHINE_AD")
# Jobs acquire their locks one job at a time, so that no lock is taken during the scan.
exec 3>> "$audit_directory/locks/mutex"
flock 3
descriptor=3
for cap in "runs-of-$name:1" "${machine%.*}" "$@"; do
    acquire_lock $((descriptor += 1)) "$cap"
done
exec 3>&-

[ "$(id -u)" = 0 ] && echo "$name ran as root" >> "$audit_directory/violations"
run="$name $(get_attribute NumShadowStarts "$_CONDOR_JOB_AD")"
echo "$run" || exit
sleep "$seconds"
echo "$run" > result
