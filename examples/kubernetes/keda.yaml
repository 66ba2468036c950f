# Scales the Deployment `vllm` to the number that Warmpath recommends, down to zero.
# It goes with examples/configs/kubernetes.yaml, and needs Prometheus to scrape the admin address.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: vllm}
spec:
  scaleTargetRef: {name: vllm}
  minReplicaCount: 0
  maxReplicaCount: 16
  # Warmpath has applied its own delays already.
  pollingInterval: 2
  cooldownPeriod: 0
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 0}
  triggers:
    - type: prometheus
      # With a threshold of 1, the value is the number of replicas.
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: max(warmpath_recommended_replicas{pool="default"})
        threshold: "1"
        # A missing metric must not read as zero replicas.
        ignoreNullValues: "false"
