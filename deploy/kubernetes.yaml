# A nightly job and its Dask cluster. Put your registry's name for the image in place of bigface:local.
# It needs three secrets from make-certificates.sh, one for each ROLE of scheduler, worker and client:
#   kubectl create secret generic bigface-ROLE --from-file=FOLDER/ROLE
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: bigface-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
# By default fsGroup is not applied to a ReadWriteMany volume, so this gives its top folder to the job's user, once.
# It is apart from the other pods, which still run where root is forbidden.
apiVersion: batch/v1
kind: Job
metadata:
  name: bigface-volume
spec:
  ttlSecondsAfterFinished: 600 # A Job cannot be changed, so it must be gone before another image is applied.
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: chown
          image: bigface:local
          command: [chown, "10001:10001", /srv/bigface/data]
          resources:
            limits: {cpu: 100m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: data, mountPath: /srv/bigface/data}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: bigface-data}}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bigface
spec:
  podSelector:
    matchLabels: {app: bigface}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: bigface}
      ports: [{port: 8786}, {port: 8788}, {port: 8789}]
---
apiVersion: v1
kind: Service
metadata:
  name: bigface-scheduler
spec:
  type: ClusterIP
  selector: {app: bigface, role: scheduler}
  ports: [{name: dask, port: 8786}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bigface-scheduler
spec:
  replicas: 1
  strategy: {type: Recreate} # Two schedulers at once would split the workers.
  selector:
    matchLabels: {app: bigface, role: scheduler}
  template:
    metadata:
      labels: {app: bigface, role: scheduler}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: bigface:local
          # Even with no dashboard Dask serves HTTP pages, which TLS does not protect. So they are bound to loopback.
          command: [dask, scheduler, --protocol, tls, --port, "8786",
                    --tls-ca-file, /tls/ca.pem, --tls-cert, /tls/cert.pem, --tls-key, /tls/key.pem,
                    --no-dashboard, --dashboard-address, "127.0.0.1:0"]
          resources:
            requests: {cpu: 500m}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tls, secret: {secretName: bigface-scheduler}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bigface-worker
spec:
  replicas: 2
  selector:
    matchLabels: {app: bigface, role: worker}
  template:
    metadata:
      labels: {app: bigface, role: worker}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # Or every start walks all the photos.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: bigface:local
          command: [dask, worker, "tls://bigface-scheduler:8786", --worker-port, "8788", --nanny-port, "8789",
                    --tls-ca-file, /tls/ca.pem, --tls-cert, /tls/cert.pem, --tls-key, /tls/key.pem,
                    --no-dashboard, --dashboard-address, "127.0.0.1:0"]
          # Dask takes its threads and its memory limit from these.
          resources:
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: data, mountPath: /srv/bigface/data}
      volumes:
        - {name: tls, secret: {secretName: bigface-worker}}
        - {name: tmp, emptyDir: {}}
        - {name: data, persistentVolumeClaim: {claimName: bigface-data}}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: bigface
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      podFailurePolicy:
        rules:
          # A bad job file (2) or a rejected model (3) would only repeat, and a retry would defeat the deadline (6).
          - action: FailJob
            onExitCodes: {operator: In, values: [2, 3, 6]}
      template:
        metadata:
          labels: {app: bigface, role: client}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: job
              image: bigface:local
              command: [bigface, run, /srv/bigface/job.toml, --scheduler, "tls://bigface-scheduler:8786",
                        --tls, /tls/ca.pem, /tls/cert.pem, /tls/key.pem]
              # The workers write their spill files where the job says, so that must be on the shared volume.
              env:
                - {name: DASK_TEMPORARY_DIRECTORY, value: /srv/bigface/data/scratch}
              resources:
                limits: {cpu: "2", memory: 4Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: tls, mountPath: /tls, readOnly: true}
                - {name: tmp, mountPath: /tmp}
                - {name: data, mountPath: /srv/bigface/data}
          volumes:
            - {name: tls, secret: {secretName: bigface-client}}
            - {name: tmp, emptyDir: {}}
            - {name: data, persistentVolumeClaim: {claimName: bigface-data}}
