# The admin port is left out, so that a change of type does not publish it.
apiVersion: v1
kind: Service
metadata:
  {{- include "warmpath.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- if eq .Values.service.type "LoadBalancer" }}
  # A client's address is its tenant, so no node may put its own in its place.
  externalTrafficPolicy: Local
  {{- end }}
  selector:
    {{- include "warmpath.selector" . | nindent 4 }}
  ports:
    {{- if eq .Values.mode "picker" }}
    - {name: grpc-ext-proc, port: 9002, targetPort: ext-proc, appProtocol: http2}
    {{- end }}
    {{- if or (eq .Values.mode "proxy") (include "warmpath.hasBatchPort" .) }}
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
    {{- end }}
