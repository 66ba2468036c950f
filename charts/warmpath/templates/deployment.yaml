{{- $isPicker := eq .Values.mode "picker" }}
{{- $repository := required "no image is published; build packaging/Dockerfile, push it, and set image.repository" .Values.image.repository }}
{{- /* Requests still arrive until every node and gateway has heard that a pod is leaving. */}}
{{- $noticeSeconds := 10 }}
{{- $annotations := dict "prometheus.io/scrape" "true" "prometheus.io/port" "9190" }}
{{- /* These keys take effect only in a new pod. */}}
{{- $_ := set $annotations "checksum/config" (pick .Values.config "ca_file" "envoy" | toJson | sha256sum) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "warmpath.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicaCount }}
  strategy:
    {{- if .Values.batch.existingClaim }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  selector:
    matchLabels:
      {{- include "warmpath.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "warmpath.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- mergeOverwrite $annotations .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "warmpath.name" . }}
      automountServiceAccountToken: {{ not (empty (include "warmpath.watched" . | fromYaml)) }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $noticeSeconds .Values.drainSeconds 5 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key, $value := pick .Values "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- if $value }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "warmpath.selector" . | nindent 14 }}
      containers:
        - name: warmpath
          image: {{ print $repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- if $isPicker }}
            - picker
            - --listen=0.0.0.0:9002
            - --health-listen=0.0.0.0:9003
            {{- else }}
            - up
            - --listen=0.0.0.0:8080
            {{- if and .Values.accessLog (not (contains "--access-log" (join " " .Values.extraArgs))) }}
            - --access-log=/dev/stdout
            {{- end }}
            {{- end }}
            - --admin=0.0.0.0:9190
            - --config=/etc/warmpath/config/warmpath.yaml
            - --workers={{ int .Values.workers }}
            - --drain-timeout={{ int .Values.drainSeconds }}s
            {{- if .Values.tlsSecret }}
            - --tls-cert=/etc/warmpath/tls/tls.crt
            - --tls-key=/etc/warmpath/tls/tls.key
            {{- end }}
            {{- if .Values.batch.existingClaim }}
            - --batch-dir=/var/lib/warmpath/batch
            {{- end }}
            {{- with .Values.batch.redis }}
            - {{ print "--batch-redis=" . | quote }}
            {{- end }}
            {{- if include "warmpath.hasBatchPort" . }}
            - --batch-listen=0.0.0.0:8080
            - {{ print "--batch-url=" .Values.batch.url | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: WARMPATH_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          envFrom: {{ toJson .Values.envFrom }}
          ports:
            - {name: admin, containerPort: 9190}
            {{- if $isPicker }}
            - {name: ext-proc, containerPort: 9002}
            - {name: health, containerPort: 9003}
            {{- end }}
            {{- if or (not $isPicker) (include "warmpath.hasBatchPort" .) }}
            - {name: http, containerPort: 8080}
            {{- end }}
          startupProbe:
            httpGet: {path: /metrics, port: admin}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /ready, port: admin}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /metrics, port: admin}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote $noticeSeconds }}]}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/warmpath/config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /etc/warmpath/tls, readOnly: true}
            {{- end }}
            {{- if .Values.batch.existingClaim }}
            - {name: batch, mountPath: /var/lib/warmpath}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "warmpath.name" . }}}}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.batch.existingClaim }}
        - {name: batch, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
