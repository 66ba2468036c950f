{{- /* The rules between values, which values.schema.json could not explain. */ -}}
{{- with .Values -}}
{{- if eq .mode "proxy" -}}
  {{- if or .inferencePool.name .inferencePool.matchLabels .gateway.provider .gateway.name .tlsSecret .batch.url -}}
    {{- fail "inferencePool, gateway, tlsSecret and batch.url are for a picker; set mode: picker, or remove them" -}}
  {{- end -}}
{{- else -}}
  {{- $_ := required "set gateway.provider to istio, envoy-ai-gateway, agentgateway, nginx or gke" .gateway.provider -}}
  {{- if not (or .inferencePool.name .inferencePool.matchLabels) -}}
    {{- fail "set inferencePool.matchLabels to the labels of your model servers, or inferencePool.name to a pool that exists" -}}
  {{- end -}}
  {{- if ne .service.type "ClusterIP" -}}
    {{- fail "a picker does not authenticate its callers, so service.type must be ClusterIP" -}}
  {{- end -}}
  {{- if and (eq .gateway.provider "gke") .networkPolicy.enabled (not .networkPolicy.from) -}}
    {{- fail "GKE's load balancer is not a pod; set networkPolicy.from to an ipBlock with your proxy-only subnet" -}}
  {{- end -}}
  {{- if and (include "warmpath.hasBatchPort" $) (not .batch.url) -}}
    {{- fail "a picker sends a batch's lines through its gateway; set batch.url to the gateway's URL" -}}
  {{- end -}}
{{- end -}}
{{- if and .batch.existingClaim (or .batch.redis (gt (int .replicaCount) 1)) -}}
  {{- fail "batch.existingClaim is the store of a single pod; use only batch.redis, or only the claim with replicaCount: 1" -}}
{{- end -}}
{{- end -}}
