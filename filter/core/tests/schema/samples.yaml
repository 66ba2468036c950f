# Valid documents that between them have every key of the schema.
- replicas: [http://a]
  max_body_bytes: 1.5 MB
  allow_control_routes: [/reset_prefix_cache]
  aliases:
    "claude-*": m
    coder: {targets: [m, {model: v2, pool: default, weight: 2, max_model_len: 8}], fallbacks: [big], max_wait: 2s}
  ca_file: ca.pem
  tenant_header: x-team
  tenants:
    a: {keys: ["sha256:9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"], priority: -1, share: 2,
        models: ["m*"], requests_per_minute: 1, requests_per_day: 1, tokens_per_minute: 1, tokens_per_day: 1,
        max_ongoing_requests: 1}
    b:
- {discovery: api, policy_classes: [{name: c, quantum: 1}], tenants: {a: {class: c}}}
- replicas: [http://a]
  annotations: {response_headers: true, access_log: true, queue_duration_header: true}
  picker: {fallbacks: 2}
  tracing: {endpoint: "http://c:4317", protocol: grpc, sample_ratio: 0.5, service_name: s, headers: {key: {env: K}}}
  envoy: {shim_cluster: s, reentry_address: "127.0.0.1:1", eds: false, subset_hint: false}
- replicas:
    - {url: "HTTPS://a/v1", id: a, server_name: a, node: a, zone: z, role: decode, metadata: {gpu: 1},
       api_key: {file: key}, cache_tokens: 1, host_cache_tokens: 1, p2p_port: 1,
       models: [m], adapters: [a], max_lora: 1, max_ongoing_requests: 1,
       max_num_batched_tokens: 1, kv_events: {port: 1, replay_port: 2, topic: t}, data_parallel_size: 1}
- {discovery: api, routes: [/v1], ttft_slo: slo_first, tps_slo: BestEffort, non_cached_tokens: 1, kv_events: false,
   data_parallel_size: 2, models: [m], accept_unloaded_adapters: true, max_lora: 1, prefer_local_node: false,
   prefer_local_zone: false, cache_tokens: 1, api_key: {env: K}, observe_only: true, warm_up: "0",
   hang_timeout: 1m 30s, stall_timeout: 45s, continue_streams: false, poll_interval: 1.5s, prefill_protocol: nixl,
   host_cache_tokens: 1, p2p_port: 1}
- {discovery: {file: targets.yaml}, late_binding: false, max_ongoing_requests: 1, max_num_batched_tokens: 1,
   max_queued_requests: 1, max_queued_bytes: 1024, queue_timeout: 1m, refusal_status: 529, trust_hints: true,
   trust_objectives: true, objectives: {o: {priority: -1}}, initial_backoff_s: 1, backoff_multiplier: 1, max_backoff_s: 1,
   conversation_admission: false, conversation_timeout: 5m, batch_slowdown: {first_token: 0.5, per_token: 0.1}}
- discovery: {controller: {url: "http://c", pool: p, token: {env: T}}}
  autoscaling: {min_replicas: 0, max_replicas: 2, target_ongoing_requests: 1, upscaling_factor: 1,
    downscaling_factor: 1, upscale_delay_s: 1, downscale_delay_s: 1, downscale_to_zero_delay_s: 1,
    look_back_period_s: 1, metrics_interval_s: 1}
- discovery: {dns: {url: "http://d", interval: 1s, nameserver: "127.0.0.1:53"}}
  prometheus: {url: "http://p", cache_ttl: 1s, timeout: 1s, username: u, password: {env: P}}
  redis: {tls: true, username: u, password: {env: P}, timeout: 1s}
  peers: {address: "r:6379", key: {env: K}, key_prefix: k, history: 1MiB, turn: 5ms}
- discovery: {kubernetes: {service: s, namespace: ns, port: http, server_name: s, kubeconfig: k}}
  prometheus: {gcp_project: p}
- pools: [{name: p, discovery: {kubernetes: {inference_pool: p}}, policy: least-request, policy_params: {}, warm_up: 1s}]
- discovery: api
  admission: {max_running_requests: 1, max_waiting_requests: 1, max_kv_tokens: 1, max_pending_prefill_tokens: 1,
    max_inflight_requests: 1}
  buckets:
    - {id: b, rank: -1, min_input_tokens: 1, max_input_tokens: 9, max_context_tokens: 9, ttft_ms: 1, tokens_per_second: 1,
       plain: {engines: [a], policy: round-robin, policy_params: {}, admission: {}}}
- {discovery: api, buckets: [{id: b, prefill: {}, decode: {}}]}

# Policies.
- {discovery: api, policy_params: {}}
- {discovery: api, policy: prefix-aware, policy_params: {imbalanced_threshold: 1, match_rate_threshold: 0.5}}
- {discovery: api, policy: session-aware, policy_params: {session_id_header: s, session_idle_secs: 1, max_bindings: 1,
   new_session_policy: least-request}}
- {discovery: api, policy: two-tier, policy_params: {cache_threshold: 0.5, balance_abs_threshold: 1, balance_rel_threshold: 2}}
- discovery: api
  policy: kv-cost
  policy_params: {block_size: 1, overlap_score_credit: 1, overlap_score_credit_decay: 1, host_cache_hit_weight: 1,
    disk_cache_hit_weight: 1, shared_cache_multiplier: 1, prefill_load_scale: 1, decode_active_request_weight: 1,
    router_temperature: 1, router_track_prefill_tokens: false}
- discovery: api
  policy: cache-aware
  policy_params: {cache_affinity_min_matched_tokens: 1, cache_affinity_min_match_ratio: 0.5,
    cache_candidate_min_workers: 1, cache_candidate_ratio: 0.5, cache_candidate_max_workers: 9,
    cache_switch_margin_tokens: 1, pressure_guard: false, pressure_abs_threshold_tokens: 1,
    pressure_abs_threshold_ms: 1, pressure_rel_threshold: 2, worker_queue_limit: 2, saturation_queue_floor: 1,
    indexer: {endpoint: "unix:i", timeout: 1s, max_concurrent: 1}}

# Policy files.
- {discovery: api, policy_classes: [{name: c, quantum: 1, spare_capacity: true}]}
- discovery: api
  default_policy_family: f
  uncached_isl_buckets: [{min_tokens: 0, bucket: b}]
  policy_classes:
    - {name: c, policy_family: f, cache_bucket: b, queue_policy: wspt, quantum: 1, prefill_busy_threshold: 1,
       prefill_busy_threshold_frac: 1, request_queue_limit_per_worker: 1, raw_isl_token_queue_limit_per_worker: 1,
       cached_token_queue_limit_per_worker: 1, uncached_token_queue_limit_per_worker: 1, late_binding: true,
       deadline: 1m, max_starvation: 1s, gate: {gate_type: constant}, deferrable: true}
- discovery: api
  models: &models
    m: {default_policy_family: f, uncached_isl_buckets: [{min_tokens: 0, bucket: b}],
        policy_classes: [{name: c, policy_family: f, cache_bucket: b, quantum: 1}]}
- {discovery: api, policy_config: {models: *models}}
- discovery: api
  default_policy_class: c
  policy_classes: [{name: c, quantum: 1, queue_policy: edf, slo_ttft_ms: 1, controlled_delay: true, decode_busy_threshold_frac: 1}]
- discovery: api
  request_classifier: {type: thunderagent, parameters: {any: 1}}
  worker_selection:
    aggregated: {type: plugin, parameters: {any: 1}, busy_threshold: {active_decode_blocks: 1, active_prefill_tokens_frac: 1}}
    prefill: i
    decode: default
    encode: i
    default: i
    instances: [{name: i, type: plugin, parameters: {any: 1}}]
- discovery: api
  router: {host_cache_hit_weight: 1, disk_cache_hit_weight: 1, router_track_prefill_tokens: true, use_kv_events: true,
    router_replica_sync: true, router_track_active_blocks: true, router_track_output_blocks: true,
    router_assume_kv_reuse: true, router_prefill_load_model: none, router_ttl_secs: 1, router_predicted_ttl_secs: 1,
    router_approximate_cache_policy: ttl, router_event_threads: 1, use_remote_indexer: true, serve_indexer: true,
    enable_session_prefix_index: true, shared_cache_type: none, router_tracking_hash: h, router_tracking_key_file: f,
    router_tracking_key_id: k}
- pools: [{name: p, discovery: api, models: *models}]

# Gates.
- discovery: api
  gate: {gate_type: saturation, name: g, gate_params: {threshold: "0.5", queue_depth_threshold: 1,
    kv_cache_util_threshold: 0.5, fallback: 1, max_concurrency: 1}}
- discovery: api
  prometheus: {url: "http://p", token: {env: T}}
  gate:
    gate_type: composite
    gate_params:
      gates:
        - {gate_type: prometheus-saturation, gate_params: {pool: p, namespace: ns}}
        - {gate_type: prometheus-budget, gate_params: {pool: p, baseline: 0.5}}
        - {gate_type: prometheus-query, gate_params: {query: q, pool: p, reduce: sum}}
        - {gate_type: prometheus-binary, gate_params: {model_name: m}}
        - {gate_type: inference-pool-ready, gate_params: {pool: p, min_ready_endpoints: 2, fail_open: "true"}}
- discovery: api
  gate: {gate_type: endpoint-scrape, gate_params: {url: "http://e", metric: m, labels: {l: 1}, max_count_per_pod: 1,
    pods_url: "http://e", pods_metric: m, pods_labels: '{"l": "v"}'}}
- {discovery: api, gate: {gate_type: endpoint-scrape, gate_params: {url: "http://e", metric: m, value_type: budget}}}
- discovery: api
  gate: {gate_type: redis-leased-rate, gate_params: {address: "r:1", control_key: c, state_key: s, pool_id: p, burst_seconds: 1}}
- {discovery: api, gate: {gate_type: sql-quota, gate_params: {limit: 1}}}
- {discovery: api, gate: {gate_type: redis, gate_params: {address: "r:1", budget_key: k}}}
- {discovery: api, gate: {gate_type: redis-quota, gate_params: {address: "r:1", limit: "1e3"}}}
- discovery: api
  gate: {gate_type: redis-quota, gate_params: {address: "r:1", limit: 1, attribute: a, mode: concurrency, window: 1s,
    prefix: p, gating_mode: classifying}}
- {discovery: api, gate: {gate_type: token-quota, gate_params: {limit: 1, default_max_tokens: 1}}}
- {discovery: api, gate: {gate_type: local-max-concurrency, gate_params: {limit: 1}}}
- {discovery: api, gate: {gate_type: wait-on-refuse, gate_params: {gate: '{"gate_type": "constant"}'}}}
- discovery: api
  gate: {gate_type: tier-priority-admission, gate_params: {saturation_gate: saturation,
    saturation_gate_params: {threshold: 0.5}, tier_label: t}}
