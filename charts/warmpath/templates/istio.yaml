{{- if eq .Values.gateway.provider "istio" }}
# Istio calls a picker without TLS unless it is told otherwise.
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  {{- include "warmpath.metadata" . | nindent 2 }}
spec:
  host: {{ include "warmpath.name" . }}
  trafficPolicy:
    portLevelSettings:
      - port: {number: 9002}
        tls: {mode: SIMPLE, insecureSkipVerify: true}
{{- end }}
