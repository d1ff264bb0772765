# RL on two nodes of eight GPUs. The first pod runs the pipeline, and the other joins its rl stage.
# It needs the image trimtab:cuda, a ReadWriteMany claim `trimtab-workspace` that holds a workspace,
# a secret `trimtab` with MLFLOW_TRACKING_URI and PREFECT_API_URL, and in params.yaml:
#   launch: {rl: torchrun --no-python}
apiVersion: v1
kind: Service
metadata:
  name: trimtab
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: trimtab}
---
# PyTorch's rendezvous has no password, so only the job's own pods may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: trimtab
spec:
  podSelector: {matchLabels: {app: trimtab}}
  ingress:
    - from: [{podSelector: {matchLabels: {app: trimtab}}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trimtab
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 3
  successPolicy:
    rules: [{succeededIndexes: "0"}]
  template:
    metadata:
      labels: {app: trimtab}
    spec:
      subdomain: trimtab
      restartPolicy: Never
      shareProcessNamespace: true  # Its pause process reaps orphans.
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: trimtab
          image: trimtab:cuda
          command:
            - sh
            - -c
            - |
              export PET_NODE_RANK="$JOB_COMPLETION_INDEX"
              [ "$PET_NODE_RANK" = 0 ] && exec trimtab run
              # It loops, since the rl stage starts late and may be retried.
              while :; do torchrun --no-python trimtab stage rl; sleep 5; done
          env:  # torchrun reads its flags from these.
            - {name: PET_NNODES, value: "2"}
            - {name: PET_NPROC_PER_NODE, value: "8"}
            - {name: PET_MASTER_ADDR, value: trimtab-0.trimtab}
            - {name: PET_MASTER_PORT, value: "29500"}
          envFrom: [{secretRef: {name: trimtab}}]
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: workspace, mountPath: /workspace}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: workspace, persistentVolumeClaim: {claimName: trimtab-workspace}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
