#!/bin/sh
# A pilot: adds one Slurm allocation to a Kuntur pool, and exits after ten idle minutes.
#
#   (umask 077; cat > ~/.kuntur-join)    # paste what `kuntur invite machine` printed
#   sbatch --array=1-10 slurm.sh
#
#SBATCH --job-name=kuntur-pilot
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=12:00:00
# Jobs are signalled eleven minutes before the time limit, and have ten minutes to save their files.
#SBATCH --signal=B:TERM@660
set -eu
export _CONDOR_SHUTDOWN_GRACEFUL_TIMEOUT=600

# The token is in a file, because every user of the node can read a command line, and Slurm stores the script.
KUNTUR_JOIN=$(cat "${KUNTUR_JOIN_FILE:-$HOME/.kuntur-join}")
export KUNTUR_JOIN
exec kuntur join --pilot
