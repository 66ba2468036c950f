apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "warmpath.metadata" . | nindent 2 }}
data:
  warmpath.yaml: |
    {{- include "warmpath.config" . | nindent 4 }}
