# Two models in one pool, behind API keys. One replica reports no metrics and lists no models.
api_key: {env: ENGINE_API_KEY}
replicas:
  - http://gpu-1:8000
  - https://gpu-2.internal:8443
  - url: http://gpu-3:30000
    models: [small-model]
    cache_tokens: 400000
    api_key: {file: /run/secrets/gpu-3}
allow_control_routes: [/reset_prefix_cache]
