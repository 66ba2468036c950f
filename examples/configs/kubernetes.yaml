# Follows the Service `vllm`, and recommends how many replicas it should have.
# examples/kubernetes has the permissions that this needs, and a KEDA scaler that follows it.
discovery:
  kubernetes: {service: vllm}
# Named here, so that it is known while the pool is scaled to zero.
models: [meta-llama/Llama-3.1-8B-Instruct]
# Long enough for an engine to start.
queue_timeout: 10m
autoscaling:
  min_replicas: 0
  max_replicas: 16
  target_ongoing_requests: 32
