#!/bin/sh
# Submits two jobs, follows them and removes them, with curl.
set -eu
cd "$(dirname "$0")"
. ../pool.sh

# The token is kept in a file, because every user of a host can read a command line.
(umask 077; kuntur pass | sed 's/^/Authorization: Bearer /' > "$KUNTUR_DIR/header")
schedd=http://$(cat "$KUNTUR_DIR/schedd.lock")
post_json() {
    curl -sS --noproxy '*' --fail-with-body -H @"$KUNTUR_DIR/header" -d "$2" "$schedd$1"
    echo
}

queued=$(post_json /jobs/submit '{"folder": "/tmp", "text": "shell = sleep 600\nrequest_disk = 1M\nqueue 2"}')
echo "$queued"
cluster=$(echo "$queued" | sed 's/.*"cluster":\([0-9]*\).*/\1/')

until post_json /clusters/watch '{"cluster": '"$cluster"'}' | grep '"running":2'; do sleep 0.1; done

selection='"selection": {"picks": [{"Cluster": '"$cluster"'}]}'
post_json /jobs/act "{$selection, "'"action": {"Remove": {"reason": "no longer needed"}}}'
until post_json /clusters/watch '{"cluster": '"$cluster"'}' | grep '"ended":2'; do sleep 0.1; done
post_json /history "{$selection}" | grep RemoveReason
