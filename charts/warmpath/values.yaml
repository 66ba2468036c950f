# `proxy` runs Envoy with the filter, for clients to call. See docs/how-to/helm.md.
# `picker` runs an endpoint picker, for a gateway to call. See docs/how-to/endpoint-picker.md.
mode: proxy

image:
  # Required, because no image is published. Build packaging/Dockerfile, and push it.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Warmpath's configuration: see docs/reference/configuration.md. Running pods take up a change.
# A proxy needs `discovery`, `replicas` or `pools`. A picker follows its InferencePool by default.
config: {}

# Several pods lose cache hits, unless `config.peers` connects them and gives them one key.
replicaCount: 1
# Threads in each pod. One handles thousands of requests a second.
workers: 2
# How long a pod that has stopped taking requests waits for those that it has. The default allows
# the longest wait in a queue, and a long reply.
drainSeconds: 1800
# Whether a proxy logs each request to standard output. A picker's gateway has its own log.
accessLog: true

# The proxy's Service. A picker's is always of the type ClusterIP.
service:
  type: ClusterIP
  port: 80
  annotations: {}

# The picker's InferencePool.
inferencePool:
  # By default, the release's name.
  name: ""
  # The labels of the model servers' pods. Without any, `name` must be a pool that exists already.
  matchLabels: {}
  targetPorts: [8000]
  # While no picker answers, FailOpen lets requests through with none of Warmpath's guards.
  failureMode: FailClose

# The Gateway that calls the picker.
gateway:
  # Required for a picker: istio, envoy-ai-gateway, agentgateway, nginx or gke.
  provider: ""
  # With a name, the chart adds an HTTPRoute from that Gateway to the pool.
  name: ""
  # By default, the release's namespace.
  namespace: ""
  # The route's host names. Without any, it takes every request that no other route claims.
  hostnames: []

# A Secret of the type kubernetes.io/tls for the picker. By default its certificate is self-signed.
tlsSecret: ""

# The Files and Batch APIs are off until you name one of the two stores.
batch:
  # A PersistentVolumeClaim. Only one pod can use it, so an upgrade stops the old pod first.
  existingClaim: ""
  # Redis, as HOST:PORT. Every pod then needs the same WARMPATH_BATCH_KEY in its environment.
  redis: ""
  # For a picker: the gateway's URL, to which the lines are sent.
  url: ""

# Neither the picker's port nor the admin address's pages ask who is calling.
networkPolicy:
  enabled: true
  # The peers that may send requests. By default anyone may call a proxy, and only the Gateway's
  # pods may call a picker.
  from: []
  # The peers that may reach the admin address, which has the metrics and the replicas' addresses.
  adminFrom:
    - podSelector: {}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# For the Prometheus Operator. The pods also have the prometheus.io annotations.
podMonitor:
  enabled: false
  labels: {}

# No limits: `config.max_queued_bytes` bounds the bodies that are held, to 1 GiB by default.
resources:
  requests: {cpu: "1", memory: 1536Mi}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# Secrets reach Warmpath through these: WARMPATH_ADMIN_TOKEN, and any that `config` names.
env: []
envFrom: []
volumes: []
volumeMounts: []

extraArgs: []
serviceAccountAnnotations: {}
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
