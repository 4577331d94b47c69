# Pilots: each adds one pod to a Kuntur pool, and exits after ten idle minutes.
#
#   kuntur invite machine | kubectl create secret generic kuntur-join --from-file=line=/dev/stdin
#   kubectl create -f kubernetes.yaml
apiVersion: batch/v1
kind: Job
metadata:
  generateName: kuntur-pilot-
spec:
  parallelism: 10
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
      # A minute more than SHUTDOWN_GRACEFUL_TIMEOUT below, which is the time that jobs have to vacate.
      terminationGracePeriodSeconds: 660
      # Jobs must not have access to the Kubernetes API.
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: pilot
          # Use your own image, with `kuntur` on the PATH, `curl`, and the software that jobs need.
          image: registry.example.org/kuntur-pilot
          command: [kuntur, join, --pilot]
          env:
            - name: KUNTUR_JOIN
              valueFrom: { secretKeyRef: { name: kuntur-join, key: line } }
            - name: TMPDIR
              value: /scratch
            - name: _CONDOR_SHUTDOWN_GRACEFUL_TIMEOUT
              value: "600"
            # Cores and memory are detected. The disk size, in KiB, is that of the volume below.
            - name: _CONDOR_DISK
              value: "20000000"
          resources:
            limits: { cpu: 4, memory: 8Gi }
          # As root with only these capabilities, the pilot runs each job under a separate uid.
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            seccompProfile: { type: RuntimeDefault }
            capabilities:
              drop: [ALL]
              add: [CHOWN, DAC_OVERRIDE, KILL, SETGID, SETUID]
          volumeMounts:
            - { name: scratch, mountPath: /scratch }
      volumes:
        - name: scratch
          emptyDir: { sizeLimit: 20Gi }
