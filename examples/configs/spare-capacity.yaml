# warmpath fleet -n 2 --listen 127.0.0.1:8001
# warmpath up --config examples/configs/spare-capacity.yaml
#
# Requests with `x-dynamo-meta-policy-class: batch` start only while the fleet has room to spare,
# and wait for up to ten minutes. All others pass no gate.
replicas:
  - http://127.0.0.1:8001
  - http://127.0.0.1:8002
trust_hints: true
policy_config:
  default_policy_family: interactive
  uncached_isl_buckets: [{min_tokens: 0, bucket: any}]
  policy_classes:
    - {name: live, policy_family: interactive, cache_bucket: any, quantum: 8000}
    - name: batch
      quantum: 1000
      late_binding: true
      queue_policy: fcfs
      deadline: 10m
      deferrable: true
      gate: {gate_type: saturation, gate_params: {threshold: 0.75}}
