{{- if .Values.gateway.name }}
{{- /* Of the gateways that read this field, only Envoy's limits a request by default, to 15 s. */}}
{{- $hasTimeout := eq .Values.gateway.provider "envoy-ai-gateway" }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "warmpath.metadata" . | nindent 2 }}
spec:
  parentRefs:
    - name: {{ quote .Values.gateway.name }}
      namespace: {{ .Values.gateway.namespace | default .Release.Namespace | quote }}
  {{- with .Values.gateway.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - backendRefs:
        - {{ include "warmpath.poolRef" . }}
      {{- if $hasTimeout }}
      timeouts: {request: 0s}
      {{- end }}
    {{- if include "warmpath.hasBatchPort" . }}
    - matches:
        - path: {type: PathPrefix, value: /v1/files}
        - path: {type: PathPrefix, value: /v1/batches}
      backendRefs:
        - {name: {{ include "warmpath.name" . }}, port: {{ int .Values.service.port }}}
      {{- if $hasTimeout }}
      timeouts: {request: 0s}
      {{- end }}
    {{- end }}
{{- end }}
