{{- define "warmpath.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-warmpath") (contains "warmpath" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "warmpath.selector" -}}
app.kubernetes.io/name: warmpath
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end -}}

{{- define "warmpath.labels" -}}
{{ include "warmpath.selector" . }}
app.kubernetes.io/version: {{ quote .Chart.AppVersion }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "warmpath.metadata" -}}
name: {{ include "warmpath.name" . }}
namespace: {{ quote .Release.Namespace }}
labels:
  {{- include "warmpath.labels" . | nindent 2 }}
{{- end -}}

{{- define "warmpath.pool" -}}
{{- .Values.inferencePool.name | default .Release.Name -}}
{{- end -}}

{{/* A reference to the InferencePool, as routes and policies spell it. */}}
{{- define "warmpath.poolRef" -}}
{group: inference.networking.k8s.io, kind: InferencePool, name: {{ include "warmpath.pool" . | quote }}}
{{- end -}}

{{/* Not empty if a picker serves the Batch API, which it does on a port of its own. */}}
{{- define "warmpath.hasBatchPort" -}}
{{- if and (eq .Values.mode "picker") (or .Values.batch.existingClaim .Values.batch.redis) }}true{{ end -}}
{{- end -}}

{{/* Warmpath's configuration, as YAML. */}}
{{- define "warmpath.config" -}}
{{- $config := deepCopy .Values.config -}}
{{- if not (or $config.discovery $config.replicas $config.pools) -}}
  {{- if eq .Values.mode "proxy" -}}
    {{- fail "config names no replicas; set config.discovery, as in {kubernetes: {service: vllm}}" -}}
  {{- end -}}
  {{- $_ := set $config "discovery" (dict "kubernetes" (dict "inference_pool" (include "warmpath.pool" .))) -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}

{{/* For each namespace that the configuration watches: whether for a Service, a pool, or both. */}}
{{- define "warmpath.watched" -}}
{{- $config := include "warmpath.config" . | fromYaml -}}
{{- $watched := dict -}}
{{- range $pool := append ($config.pools | default list) $config -}}
  {{- if kindIs "map" $pool.discovery -}}
    {{- with $pool.discovery.kubernetes -}}
      {{- $kinds := dict (ternary "service" "pool" (not .inference_pool)) true -}}
      {{- $_ := merge $watched (dict (.namespace | default $.Release.Namespace) $kinds) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- toYaml $watched -}}
{{- end -}}
