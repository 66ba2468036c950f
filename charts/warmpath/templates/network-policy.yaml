{{- if .Values.networkPolicy.enabled }}
{{- $gateway := .Values.gateway }}
{{- $namespace := $gateway.namespace | default .Release.Namespace }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "warmpath.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "warmpath.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8080
        - port: 9002
      {{- if .Values.networkPolicy.from }}
      from: {{ toJson .Values.networkPolicy.from }}
      {{- else if $gateway.provider }}
      {{- $label := "gateway.networking.k8s.io/gateway-name" }}
      {{- $home := $namespace }}
      {{- $isEnvoy := eq $gateway.provider "envoy-ai-gateway" }}
      {{- if $isEnvoy }}
      {{- /* Envoy Gateway runs every Gateway's pods in its own namespace. */}}
      {{- $label = "gateway.envoyproxy.io/owning-gateway-name" }}
      {{- $home = "envoy-gateway-system" }}
      {{- end }}
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $home }}}
          podSelector:
            matchExpressions:
              {{- if $gateway.name }}
              - {key: {{ $label }}, operator: In, values: [{{ quote $gateway.name }}]}
              {{- else }}
              - {key: {{ $label }}, operator: Exists}
              {{- end }}
              {{- if $isEnvoy }}
              - {key: gateway.envoyproxy.io/owning-gateway-namespace, operator: In, values: [{{ quote $namespace }}]}
              {{- end }}
      {{- end }}
    {{- if eq $gateway.provider "gke" }}
    # Google's health checks.
    - ports:
        - port: 9003
      from:
        - ipBlock: {cidr: 35.191.0.0/16}
        - ipBlock: {cidr: 130.211.0.0/22}
    {{- end }}
    {{- /* A rule without peers would admit everyone. */}}
    {{- with .Values.networkPolicy.adminFrom }}
    - ports:
        - port: 9190
      from: {{ toJson . }}
    {{- end }}
{{- end }}
