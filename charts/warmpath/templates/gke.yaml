{{- if and (eq .Values.gateway.provider "gke") .Values.inferencePool.matchLabels }}
# By default the load balancer probes /, which engines do not serve.
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
metadata:
  {{- include "warmpath.metadata" . | nindent 2 }}
spec:
  targetRef: {{ include "warmpath.poolRef" . }}
  default:
    config:
      type: HTTP
      httpHealthCheck: {requestPath: /health, port: {{ first .Values.inferencePool.targetPorts | int }}}
---
# By default it ends a reply after 30 s.
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
metadata:
  {{- include "warmpath.metadata" . | nindent 2 }}
spec:
  targetRef: {{ include "warmpath.poolRef" . }}
  default: {timeoutSec: 1800}
{{- end }}
