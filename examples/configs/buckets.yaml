# Short requests go to small replicas, and spill over to the large ones, which take all others.
replicas:
  - {id: small-1, url: "http://gpu-1:8000"}
  - {id: small-2, url: "http://gpu-2:8000"}
  - {id: large-1, url: "http://gpu-3:8000"}
buckets:
  - id: short
    max_context_tokens: 8192
    plain:
      engines: [small-1, small-2]
      admission: {max_inflight_requests: 64}
  - id: long
    max_context_tokens: 131072
    plain:
      engines: [large-1]
