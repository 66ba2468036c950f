# warmpath fleet -n 2 --listen 127.0.0.1:8001
# warmpath up --config examples/configs/pools.yaml
# curl -X PUT 127.0.0.1:9190/v1/pools/embeddings/targets -d '["http://127.0.0.1:8002"]'
max_queued_requests: 1000
pools:
  - name: chat
    replicas: [http://127.0.0.1:8001]
  - name: embeddings
    routes: [/v1/embeddings]
    discovery: api
    policy: least-request
