# warmpath fleet -n 2 --listen 127.0.0.1:8001
# warmpath up --config examples/configs/spare-capacity.yaml
#
# Requests with `x-dynamo-meta-policy-class: batch` run on spare capacity, and wait for up to ten
# minutes. They make the other replies at most a fifth slower.
replicas:
  - http://127.0.0.1:8001
  - http://127.0.0.1:8002
batch_slowdown: {first_token: 0.2, per_token: 0.2}
trust_hints: true
policy_config:
  default_policy_family: interactive
  uncached_isl_buckets: [{min_tokens: 0, bucket: any}]
  policy_classes:
    - {name: live, policy_family: interactive, cache_bucket: any, quantum: 8000, late_binding: true}
    - {name: batch, quantum: 1000, spare_capacity: true, deadline: 10m}
