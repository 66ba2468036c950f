{{- if .Values.inferencePool.matchLabels }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ include "warmpath.pool" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "warmpath.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{ toJson .Values.inferencePool.matchLabels }}
  targetPorts:
    {{- range .Values.inferencePool.targetPorts }}
    - number: {{ int . }}
    {{- end }}
  endpointPickerRef:
    name: {{ include "warmpath.name" . }}
    port: {number: 9002}
    failureMode: {{ .Values.inferencePool.failureMode }}
{{- end }}
