# `image` and `data` are required. docs/operations/kubernetes.md goes from here to a fed trainer.

# The whole reference of an image that you have built from deploy/Dockerfile and pushed.
image: ""
imagePullPolicy: IfNotPresent
# Names of Secrets.
imagePullSecrets: []

# The workers' data roots. Relative paths in a pipeline start at the first.
#   - {path: /data, volume: {persistentVolumeClaim: {claimName: training-data}}, subPath: imagenet}
#   - {url: "s3://my-bucket/imagenet"}
data: []

# Registered at each install and upgrade.
#   train: {json: the JSON form, as text or as YAML}
#   val: {python: a file's text, function: its function, if that is not called `val`}
# Each is listed again, unless it has `refresh: false`.
pipelines: {}

# Whether a pod's first address is an IPv6 one.
ipv6: false
# json or text.
logFormat: json

tokens:
  # Has the keys `token` and `read-token`. Without it, both are made at install and kept over upgrades.
  existingSecret: ""

tls:
  # Turns TLS on. Has the keys tls.crt, tls.key and ca.crt.
  existingSecret: ""
  # Callers must also show a certificate that ca.crt signed.
  mutual: false

control:
  # More than one needs `postgresql`.
  replicas: 1
  postgresql:
    # Holds the database's URL under `key`. Without it the registry is SQLite, on `storage`.
    existingSecret: ""
    key: url
  storage:
    size: 10Gi
    # The default is the cluster's.
    storageClassName: ""
    # In place of a claim of the chart's own.
    existingClaim: ""

  # From here on, Kubernetes' fields of the same names.
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 4Gi}
  podSecurityContext: {runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001}
  podLabels: {}
  podAnnotations: {}
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  serviceAccountName: ""
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

worker:
  # cpu or gpu.
  device: cpu
  # In place of `image`. A GPU pool needs the target `cuda`.
  image: ""
  # Not used under `autoscaling`. 0 leaves all work to sidecars.
  replicas: 2
  # Runs the Python that is sent with a pipeline, such as a PyTorch data set. Whoever has the full token can then run any
  # program in the workers' pods, with their volumes, network, service account and TLS key. The image needs its libraries.
  allowCode: false
  # Further flags of `feedline worker`, such as --file-cache=20GiB.
  args: []
  # How long a worker that is told to stop goes on for its loaders.
  drainSeconds: 20
  # How many workers, or what percentage, may be evicted at once.
  maxUnavailable: 1
  gpu:
    # Each GPU worker asks for one of these,
    resource: nvidia.com/gpu
    # or else gets its GPU from this ResourceClaimTemplate.
    claimTemplate: ""
  autoscaling:
    # Needs an adapter that serves the two gauges as custom metrics.
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # Targets for the pool's averages of feedline_trainer_starvation and feedline_worker_busy.
    starvation: 0.1
    busy: 0.8
    # In steps, since starvation can be ten times its target, and a new worker takes a while to show in it.
    behavior:
      scaleUp:
        stabilizationWindowSeconds: 60
        policies: [{type: Percent, value: 50, periodSeconds: 120}]
      scaleDown:
        stabilizationWindowSeconds: 600
        policies: [{type: Percent, value: 25, periodSeconds: 120}]

  # From here on, Kubernetes' fields of the same names.
  # A worker takes its threads and its memory budget from the limits. Requests default to them.
  resources:
    limits: {cpu: 4, memory: 8Gi}
  # No fsGroup, for which the kubelet may change the group of every file on a volume.
  podSecurityContext: {runAsUser: 10001, runAsGroup: 10001}
  podLabels: {}
  podAnnotations: {}
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  serviceAccountName: ""
  priorityClassName: ""
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Who may call the release's pods, besides each other. The lists hold a NetworkPolicy's peers.
networkPolicy:
  enabled: true
  # Every pod of the release's namespace.
  trainers:
    - podSelector: {}
  prometheus:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  prometheusRule: false
  # A ConfigMap with the label grafana_dashboard.
  dashboard: false
  # For all three, such as the label by which your Prometheus selects them.
  labels: {}
