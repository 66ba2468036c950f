# The Redis through which Warmpath's pods share their state. It keeps nothing on disk: while it is
# down, each pod routes on alone.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmpath-redis
  labels: {app.kubernetes.io/name: warmpath-redis}
spec:
  replicas: 1
  # Two at once would split the pods between them.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: warmpath-redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: warmpath-redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.2-alpine
          command: [redis-server]
          # Each pool takes about `peers.history`, which is 32 MiB by default.
          args: [--port, "6379", --requirepass, $(REDIS_PASSWORD), --save, "", --maxmemory, 256mb]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: warmpath-peers, key: REDIS_PASSWORD}}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources:
            requests: {cpu: 100m, memory: 384Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: warmpath-redis
  labels: {app.kubernetes.io/name: warmpath-redis}
spec:
  selector: {app.kubernetes.io/name: warmpath-redis}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
# Whoever can write to Redis can steer traffic among the replicas.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: warmpath-redis
  labels: {app.kubernetes.io/name: warmpath-redis}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: warmpath-redis}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: redis}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: warmpath}
