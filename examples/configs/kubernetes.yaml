# Follows the Service `vllm`, and recommends how many replicas it should have.
# It goes at the end of envoy/kubernetes/filter.yaml, in place of the configuration there.
# examples/kubernetes has the permissions that this needs, and a KEDA scaler that follows it.
discovery:
  kubernetes: {service: vllm}
peers: {address: "warmpath-redis:6379", key: {env: PEERS_KEY}}
redis: {password: {env: REDIS_PASSWORD}}
annotations: {access_log: true}
# Named here, so that it is known while the pool is scaled to zero.
models: [meta-llama/Llama-3.1-8B-Instruct]
# Long enough for an engine to start.
queue_timeout: 10m
autoscaling:
  min_replicas: 0
  max_replicas: 16
  # Each of the two pods counts only its own requests, so this is 32 for each replica.
  target_ongoing_requests: 16
