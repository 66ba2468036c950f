{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "warmpath.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- merge (include "warmpath.labels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "warmpath.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
{{- end }}
