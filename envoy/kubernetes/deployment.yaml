apiVersion: apps/v1
kind: Deployment
metadata:
  name: warmpath
  labels: {app.kubernetes.io/name: warmpath}
spec:
  # They share their prefix index through redis.yaml. Each has its own queues, so keep them few.
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app.kubernetes.io/name: warmpath}
  template:
    metadata:
      labels: {app.kubernetes.io/name: warmpath}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9190"
    spec:
      # From examples/kubernetes/rbac.yaml. Only the shim gets its token.
      serviceAccountName: warmpath
      automountServiceAccountToken: false
      # A pod stops once its requests have ended. This allows the longest wait, and a long answer.
      terminationGracePeriodSeconds: 1800
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: warmpath}

      initContainers:
        - name: module
          image: warmpath:0.1.0
          args: [wasm, --out, /run/warmpath/warmpath.wasm]
          resources:
            requests: {cpu: 100m, memory: 32Mi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: run, mountPath: /run/warmpath}

        # A sidecar: it starts before Envoy, and stops after it.
        - name: shim
          image: warmpath:0.1.0
          restartPolicy: Always
          args: [shim, --link, /run/warmpath/link.sock, --admin, "0.0.0.0:9190"]
          env:
            - name: WARMPATH_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # Without this Secret, the admin address changes nothing.
            - name: WARMPATH_ADMIN_TOKEN
              valueFrom: {secretKeyRef: {name: warmpath-admin, key: token, optional: true}}
            - name: PEERS_KEY
              valueFrom: {secretKeyRef: {name: warmpath-peers, key: PEERS_KEY}}
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: warmpath-peers, key: REDIS_PASSWORD}}
          ports:
            - {name: admin, containerPort: 9190}
          # Not /ready: that waits for Envoy, which waits for this probe.
          startupProbe:
            tcpSocket: {port: 9190}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /ready, port: 9190}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /metrics, port: 9190}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext: *confined
          volumeMounts:
            - {name: run, mountPath: /run/warmpath}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}

      containers:
        - name: envoy
          image: warmpath:0.1.0
          command: [envoy]
          args:
            - --config-path
            - /etc/warmpath/envoy/envoy.yaml
            # By default it is the node's cores, and each worker has a VM.
            - --concurrency
            - "2"
            - --disable-hot-restart
            - --drain-strategy
            - immediate
            - --drain-time-s
            - "0"
            - --log-level
            - warn
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
          lifecycle:
            preStop:
              exec: {command: [bash, /etc/warmpath/envoy/drain, "10"]}
          # No limit: held bodies count here. docs/reference/operations.md says what bounds them.
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext: *confined
          volumeMounts:
            - {name: run, mountPath: /run/warmpath, readOnly: true}
            - {name: envoy, mountPath: /etc/warmpath/envoy, readOnly: true}
            - {name: filter, mountPath: /etc/warmpath/filter, readOnly: true}

      volumes:
        - {name: run, emptyDir: {}}
        - {name: envoy, configMap: {name: warmpath-envoy}}
        - {name: filter, configMap: {name: warmpath-filter}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
