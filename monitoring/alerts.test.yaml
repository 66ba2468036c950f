# promtool test rules monitoring/alerts.test.yaml
#
# Samples are a minute apart. Each check lists every alert that fires, so all the others must be quiet.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: one shim of several is down
    interval: 1m
    input_series:
      - &ready {series: 'warmpath_ready{job="llm", instance="a"}', values: 1x60}
      - {series: 'up{job="llm", instance="a"}', values: 1x60}
      - {series: 'up{job="llm", instance="b"}', values: 1x4 0x55}
      - {series: 'warmpath_ready{job="llm", instance="b"}', values: 1x4 stale}
      # A quick restart, a shim that was never scraped, and a target that is no shim.
      - {series: 'up{job="llm", instance="c"}', values: 1x4 0 1x54}
      - {series: 'warmpath_ready{job="llm", instance="c"}', values: 1x4 stale 1x54}
      - {series: 'up{job="warmpath", instance="d"}', values: 0x60}
      - {series: 'up{job="node", instance="b"}', values: 0x60}
    promql_expr_test:
      - expr: &firing sum without (alertstate) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="WarmpathShimDown", severity="warning", job="llm", instance="b"}', value: 1}
          - {labels: '{alertname="WarmpathShimDown", severity="warning", job="warmpath", instance="d"}', value: 1}

  - name: a job's only proxy vanishes, and comes back
    interval: 1m
    input_series:
      - *ready
      - {series: 'warmpath_ready{job="other", instance="a"}', values: 1x4 stale _x9 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: []}
      - expr: *firing
        eval_time: 7m
        exp_samples:
          - {labels: '{alertname="WarmpathNoProxyReady", severity="critical", job="other"}', value: 1}
      - {expr: *firing, eval_time: 16m, exp_samples: []}

  - name: no shim was ever scraped
    interval: 1m
    input_series:
      - {series: 'up{job="node", instance="a"}', values: 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="WarmpathNoProxyReady", severity="critical"}', value: 1}

  - name: proxies are not ready
    interval: 1m
    input_series:
      - *ready
      - {series: 'warmpath_ready{job="llm", instance="b"}', values: 0x60}
      - {series: 'warmpath_ready{job="other", instance="a"}', values: 0x60}
      # It drains for ten minutes and exits.
      - {series: 'warmpath_ready{job="llm", instance="c"}', values: 0x10 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 14m
        exp_samples:
          - {labels: '{alertname="WarmpathNoProxyReady", severity="critical", job="other"}', value: 1}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="WarmpathNoProxyReady", severity="critical", job="other"}', value: 1}
          - {labels: '{alertname="WarmpathProxyNotReady", severity="warning", job="other", instance="a"}', value: 1}
          - {labels: '{alertname="WarmpathProxyNotReady", severity="warning", job="llm", instance="b"}', value: 1}

  - name: each problem has its own advice
    interval: 1m
    input_series:
      - *ready
      - {series: 'warmpath_problems{job="llm", instance="a", part="link"}', values: 0x4 1x10 0x10}
      - {series: 'warmpath_problems{job="llm", instance="a", part="config"}', values: 0x4 1x10 0x10}
      - {series: 'warmpath_problems{job="llm", instance="a", part="tracing"}', values: 0x4 1x10 0x10}
      - {series: 'warmpath_problems{job="llm", instance="a", part="secrets"}', values: 0x4 1x10 0x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 16m, exp_samples: []}
    alert_rule_test:
      - eval_time: 10m
        alertname: WarmpathProblem
        exp_alerts:
          - exp_labels: {severity: warning, job: llm, instance: a, part: link}
            exp_annotations:
              summary: The proxy at a has a link problem.
              description: >-
                `warmpath status` and /state give the cause.
                A filter has another link version, and runs as if there were no shim. Deploy both from one release.
          - exp_labels: {severity: warning, job: llm, instance: a, part: config}
            exp_annotations:
              summary: The proxy at a has a config problem.
              description: >-
                `warmpath status` and /state give the cause.
                The watched file was rejected, and the last good one runs. Mend it before the next restart, with `warmpath check`.
          - exp_labels: {severity: warning, job: llm, instance: a, part: tracing}
            exp_annotations:
              summary: The proxy at a has a tracing problem.
              description: >-
                `warmpath status` and /state give the cause.
                Spans cannot be exported, which does not affect requests. Check the collector and its address.
          - exp_labels: {severity: warning, job: llm, instance: a, part: secrets}
            exp_annotations:
              summary: The proxy at a has a secrets problem.
              description: >-
                `warmpath status` and /state give the cause.
                A secret that the document names is empty or cannot be read. Put it back; no restart is needed.

  - name: peers are cut off
    interval: 1m
    input_series:
      - *ready
      # In `split`, c has Redis but other keys. In `lost`, b has no Redis, and a is not to blame.
      - {series: 'warmpath_peers_connected{job="llm", instance="a", pool="split"}', values: 1x60}
      - {series: 'warmpath_peers{job="llm", instance="a", pool="split"}', values: 1x60}
      - {series: 'warmpath_peers_connected{job="llm", instance="b", pool="split"}', values: 1x60}
      - {series: 'warmpath_peers{job="llm", instance="b", pool="split"}', values: 1x60}
      - {series: 'warmpath_peers_connected{job="llm", instance="c", pool="split"}', values: 1x60}
      - {series: 'warmpath_peers{job="llm", instance="c", pool="split"}', values: 0x60}
      - {series: 'warmpath_peers_connected{job="llm", instance="a", pool="lost"}', values: 1x60}
      - {series: 'warmpath_peers{job="llm", instance="a", pool="lost"}', values: 0x60}
      - {series: 'warmpath_peers_connected{job="llm", instance="b", pool="lost"}', values: 0x60}
      - {series: 'warmpath_peers{job="llm", instance="b", pool="lost"}', values: 0x60}
      - {series: 'warmpath_peers_connected{job="llm", instance="a", pool="alone"}', values: 1x60}
      - {series: 'warmpath_peers{job="llm", instance="a", pool="alone"}', values: 0x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="WarmpathPeersCutOff", severity="warning", job="llm", instance="c", pool="split"}', value: 1}
          - {labels: '{alertname="WarmpathPeersCutOff", severity="warning", job="llm", instance="b", pool="lost"}', value: 1}

  - name: a pool has no replica up
    interval: 1m
    input_series:
      - *ready
      - {series: 'warmpath_replica_up{job="llm", instance="a", pool="dead", replica="r1"}', values: 0x60}
      - {series: 'warmpath_replica_up{job="llm", instance="a", pool="dead", replica="r2"}', values: 0x60}
      - {series: 'warmpath_deployment_queued_queries{job="llm", instance="a", pool="empty"}', values: 3x60}
      - {series: 'warmpath_deployment_queued_queries{job="llm", instance="a", pool="idle"}', values: 0x60}
      - {series: 'warmpath_deployment_queued_queries{job="llm", instance="a", pool="busy"}', values: 3x60}
      - {series: 'warmpath_replica_up{job="llm", instance="a", pool="busy", replica="r1"}', values: 1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="WarmpathNoReplicaUp", severity="critical", job="llm", pool="dead"}', value: 1}
          - {labels: '{alertname="WarmpathNoReplicaUp", severity="critical", job="llm", pool="empty"}', value: 1}

  - name: a pool that scales up from zero gets time to start
    interval: 1m
    input_series:
      - *ready
      - {series: 'warmpath_recommended_replicas{job="llm", instance="a", pool="p"}', values: 0x4 1x55}
      - {series: 'warmpath_deployment_queued_queries{job="llm", instance="a", pool="p"}', values: 0x4 3x55}
      - {series: 'warmpath_replica_up{job="llm", instance="a", pool="p", replica="r1"}', values: _x6 0x54}
    promql_expr_test:
      - {expr: *firing, eval_time: 18m, exp_samples: []}
      - expr: *firing
        eval_time: 23m
        exp_samples:
          - {labels: '{alertname="WarmpathNoReplicaUp", severity="critical", job="llm", pool="p"}', value: 1}

  - name: a replica is down
    interval: 1m
    input_series:
      - *ready
      - {series: 'warmpath_replica_up{job="llm", instance="a", pool="p", replica="r1"}', values: 1x60}
      # Only one proxy misses r2. r3 takes ten minutes to start.
      - {series: 'warmpath_replica_up{job="llm", instance="a", pool="p", replica="r2"}', values: 1x60}
      - {series: 'warmpath_replica_up{job="llm", instance="b", pool="p", replica="r2"}', values: 0x60}
      - {series: 'warmpath_replica_up{job="llm", instance="a", pool="p", replica="r3"}', values: 0x10 1x50}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="WarmpathReplicaDown", severity="warning", job="llm", pool="p", replica="r2"}', value: 1}

  - name: a replica ails on and off
    interval: 1m
    input_series:
      - *ready
      - {series: 'warmpath_replica_ailing{job="llm", instance="a", pool="p", replica="http://gpu-1:8000@1"}', values: 1 1 1 0 1 1 1 0 1 1 1}
      - {series: 'warmpath_replica_ailing{job="llm", instance="a", pool="p", replica="http://gpu-2:8000"}', values: 0 0 1 1 0x6}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
    alert_rule_test:
      - eval_time: 9m
        alertname: WarmpathReplicaAiling
        exp_alerts:
          - exp_labels: {severity: warning, job: llm, pool: p, replica: 'http://gpu-1:8000@1'}
            exp_annotations:
              summary: Replica http://gpu-1:8000@1 of pool p fails requests or sits on them.
              description: >-
                It is passed over, but still gets trial requests. Take it out with
                `warmpath drain http://gpu-1:8000 --pool p`, read the engine's log and restart it.
                Then undo the drain with `warmpath resume`.

  - name: a source stays down
    interval: 1m
    input_series:
      - *ready
      - {series: 'warmpath_discovery_problems{job="llm", instance="a", pool="p"}', values: 2x60}
      - {series: 'warmpath_discovery_problems{job="llm", instance="b", pool="p"}', values: 0x60}
      - {series: 'warmpath_discovery_problems{job="llm", instance="a", pool="brief"}', values: 1x5 0x55}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="WarmpathDiscoveryProblem", severity="warning", job="llm", pool="p"}', value: 1}

  - name: replicas fail requests
    interval: 1m
    input_series:
      - *ready
      - {series: 'warmpath_requests_total{job="llm", instance="a", pool="failing", replica="r1"}', values: 0+100x60}
      - {series: 'warmpath_replica_failures_total{job="llm", instance="a", pool="failing", replica="r1"}', values: 0+10x60}
      # One proxy sees 10%, but the pool 1%.
      - {series: 'warmpath_requests_total{job="llm", instance="a", pool="fine", replica="r1"}', values: 0+100x60}
      - {series: 'warmpath_replica_failures_total{job="llm", instance="a", pool="fine", replica="r1"}', values: 0+10x60}
      - {series: 'warmpath_requests_total{job="llm", instance="b", pool="fine", replica="r1"}', values: 0+900x60}
      - {series: 'warmpath_replica_failures_total{job="llm", instance="b", pool="fine", replica="r1"}', values: 0+0x60}
      # Too few to judge.
      - {series: 'warmpath_requests_total{job="llm", instance="a", pool="quiet", replica="r1"}', values: 0+1x60}
      - {series: 'warmpath_replica_failures_total{job="llm", instance="a", pool="quiet", replica="r1"}', values: 0+0.5x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="WarmpathRequestsFailing", severity="critical", job="llm", pool="failing"}', value: 1}

  - name: requests are refused
    interval: 1m
    input_series:
      - *ready
      - {series: 'warmpath_num_router_requests_total{job="overloaded", instance="a", pool="p"}', values: 0+100x60}
      - {series: 'warmpath_refusals_total{job="overloaded", instance="a", reason="queue_full"}', values: 0+4x60}
      - {series: 'warmpath_refusals_total{job="overloaded", instance="a", reason="queue_timeout"}', values: 0+4x60}
      - {series: 'warmpath_num_router_requests_total{job="stopped", instance="a", pool="p"}', values: 0+0x60}
      - {series: 'warmpath_refusals_total{job="stopped", instance="a", reason="no_replica"}', values: 0+10x60}
      - {series: 'warmpath_num_router_requests_total{job="policed", instance="a", pool="p"}', values: 0+100x60}
      - {series: 'warmpath_refusals_total{job="policed", instance="a", reason="model_not_found"}', values: 0+50x60}
      - {series: 'warmpath_refusals_total{job="policed", instance="a", reason="model_required"}', values: 0+50x60}
      - {series: 'warmpath_refusals_total{job="policed", instance="a", reason="quota_exhausted"}', values: 0+50x60}
      - {series: 'warmpath_refusals_total{job="policed", instance="a", reason="gate_closed"}', values: 0+50x60}
      - {series: 'warmpath_refusals_total{job="policed", instance="a", reason="queue_full"}', values: 0+2x60}
      - {series: 'warmpath_num_router_requests_total{job="quiet", instance="a", pool="p"}', values: 0+1x60}
      - {series: 'warmpath_refusals_total{job="quiet", instance="a", reason="queue_timeout"}', values: 0+0.5x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="WarmpathRequestsRefused", severity="critical", job="overloaded"}', value: 1}
          - {labels: '{alertname="WarmpathRequestsRefused", severity="critical", job="stopped"}', value: 1}

  - name: requests wait long
    interval: 1m
    input_series:
      - *ready
      - {series: 'warmpath_queue_wait_seconds_bucket{job="llm", instance="a", pool="p", policy_class="slow", le="16.384"}', values: 0+85x60}
      - {series: 'warmpath_queue_wait_seconds_bucket{job="llm", instance="a", pool="p", policy_class="slow", le="65.536"}', values: 0+100x60}
      - {series: 'warmpath_queue_wait_seconds_bucket{job="llm", instance="a", pool="p", policy_class="slow", le="+Inf"}', values: 0+100x60}
      - {series: 'warmpath_queue_wait_seconds_count{job="llm", instance="a", pool="p", policy_class="slow"}', values: 0+100x60}
      - {series: 'warmpath_queue_wait_seconds_bucket{job="llm", instance="a", pool="p", policy_class="fine", le="16.384"}', values: 0+95x60}
      - {series: 'warmpath_queue_wait_seconds_bucket{job="llm", instance="a", pool="p", policy_class="fine", le="65.536"}', values: 0+100x60}
      - {series: 'warmpath_queue_wait_seconds_bucket{job="llm", instance="a", pool="p", policy_class="fine", le="+Inf"}', values: 0+100x60}
      - {series: 'warmpath_queue_wait_seconds_count{job="llm", instance="a", pool="p", policy_class="fine"}', values: 0+100x60}
      - {series: 'warmpath_queue_wait_seconds_bucket{job="llm", instance="a", pool="p", policy_class="rare", le="16.384"}', values: 0+0x60}
      - {series: 'warmpath_queue_wait_seconds_bucket{job="llm", instance="a", pool="p", policy_class="rare", le="65.536"}', values: 0+1x60}
      - {series: 'warmpath_queue_wait_seconds_bucket{job="llm", instance="a", pool="p", policy_class="rare", le="+Inf"}', values: 0+1x60}
      - {series: 'warmpath_queue_wait_seconds_count{job="llm", instance="a", pool="p", policy_class="rare"}', values: 0+1x60}
      - {series: 'warmpath_queue_wait_seconds_bucket{job="llm", instance="a", pool="p", policy_class="batch", le="16.384"}', values: 0+0x60}
      - {series: 'warmpath_queue_wait_seconds_bucket{job="llm", instance="a", pool="p", policy_class="batch", le="65.536"}', values: 0+100x60}
      - {series: 'warmpath_queue_wait_seconds_bucket{job="llm", instance="a", pool="p", policy_class="batch", le="+Inf"}', values: 0+100x60}
      - {series: 'warmpath_queue_wait_seconds_count{job="llm", instance="a", pool="p", policy_class="batch"}', values: 0+100x60}
      # A class's gate excuses its waits. The pool's does not.
      - {series: 'warmpath_dispatch_budget{job="llm", instance="a", pool="p", policy_class="batch", gate="spare"}', values: 0x60}
      - {series: 'warmpath_dispatch_budget{job="llm", instance="a", pool="p", gate="quota"}', values: 1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="WarmpathQueueWaitLong", severity="warning", job="llm", pool="p", policy_class="slow"}', value: 1}

  - name: first tokens come later than predicted
    interval: 1m
    input_series:
      - *ready
      - {series: 'warmpath_first_token_seconds_count{job="llm", instance="a", pool="wrong"}', values: 0+100x60}
      - {series: 'warmpath_first_token_seconds_sum{job="llm", instance="a", pool="wrong"}', values: 0+300x60}
      - {series: 'warmpath_predicted_first_token_seconds_count{job="llm", instance="a", pool="wrong"}', values: 0+100x60}
      - {series: 'warmpath_predicted_first_token_seconds_sum{job="llm", instance="a", pool="wrong"}', values: 0+100x60}
      - {series: 'warmpath_observe_only{job="llm", instance="a", pool="wrong"}', values: 0x60}
      # Slow as predicted, wrong by little, too few to judge, and only observed.
      - {series: 'warmpath_first_token_seconds_count{job="llm", instance="a", pool="slow"}', values: 0+100x60}
      - {series: 'warmpath_first_token_seconds_sum{job="llm", instance="a", pool="slow"}', values: 0+900x60}
      - {series: 'warmpath_predicted_first_token_seconds_count{job="llm", instance="a", pool="slow"}', values: 0+100x60}
      - {series: 'warmpath_predicted_first_token_seconds_sum{job="llm", instance="a", pool="slow"}', values: 0+800x60}
      - {series: 'warmpath_first_token_seconds_count{job="llm", instance="a", pool="fast"}', values: 0+100x60}
      - {series: 'warmpath_first_token_seconds_sum{job="llm", instance="a", pool="fast"}', values: 0+20x60}
      - {series: 'warmpath_predicted_first_token_seconds_count{job="llm", instance="a", pool="fast"}', values: 0+100x60}
      - {series: 'warmpath_predicted_first_token_seconds_sum{job="llm", instance="a", pool="fast"}', values: 0+2x60}
      - {series: 'warmpath_first_token_seconds_count{job="llm", instance="a", pool="quiet"}', values: 0+1x60}
      - {series: 'warmpath_first_token_seconds_sum{job="llm", instance="a", pool="quiet"}', values: 0+9x60}
      - {series: 'warmpath_predicted_first_token_seconds_count{job="llm", instance="a", pool="quiet"}', values: 0+1x60}
      - {series: 'warmpath_predicted_first_token_seconds_sum{job="llm", instance="a", pool="quiet"}', values: 0+1x60}
      - {series: 'warmpath_first_token_seconds_count{job="llm", instance="a", pool="trial"}', values: 0+100x60}
      - {series: 'warmpath_first_token_seconds_sum{job="llm", instance="a", pool="trial"}', values: 0+300x60}
      - {series: 'warmpath_predicted_first_token_seconds_count{job="llm", instance="a", pool="trial"}', values: 0+100x60}
      - {series: 'warmpath_predicted_first_token_seconds_sum{job="llm", instance="a", pool="trial"}', values: 0+100x60}
      - {series: 'warmpath_observe_only{job="llm", instance="a", pool="trial"}', values: 1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 15m, exp_samples: []}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="WarmpathFirstTokenAbovePrediction", severity="warning", job="llm", pool="wrong"}', value: 1}

  - name: gates lose their sources
    interval: 1m
    input_series:
      - *ready
      - {series: 'warmpath_gate_metric_source_available{job="llm", instance="a", pool="p", gate="shut", inference_pool="llama"}', values: 0x60}
      - {series: 'warmpath_dispatch_budget{job="llm", instance="a", pool="p", gate="shut"}', values: 0x60}
      - {series: 'warmpath_gate_metric_source_available{job="llm", instance="a", pool="p", gate="open", inference_pool="llama"}', values: 0x60}
      - {series: 'warmpath_dispatch_budget{job="llm", instance="a", pool="p", gate="open"}', values: 1x60}
      - {series: 'warmpath_gate_metric_source_available{job="llm", instance="a", pool="p", policy_class="batch", gate="spare", inference_pool="llama"}', values: 0x60}
      - {series: 'warmpath_dispatch_budget{job="llm", instance="a", pool="p", policy_class="batch", gate="spare"}', values: 0x60}
      # Shut by its reading, as it is meant to be.
      - {series: 'warmpath_gate_metric_source_available{job="llm", instance="a", pool="p", gate="full", inference_pool="llama"}', values: 1x60}
      - {series: 'warmpath_dispatch_budget{job="llm", instance="a", pool="p", gate="full"}', values: 0x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="WarmpathPoolShutByGate", severity="critical", job="llm", pool="p", gate="shut"}', value: 1}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="WarmpathPoolShutByGate", severity="critical", job="llm", pool="p", gate="shut"}', value: 1}
          - {labels: '{alertname="WarmpathGateSourceLost", severity="warning", job="llm", pool="p", gate="shut"}', value: 1}
          - {labels: '{alertname="WarmpathGateSourceLost", severity="warning", job="llm", pool="p", gate="open"}', value: 1}
          - {labels: '{alertname="WarmpathGateSourceLost", severity="warning", job="llm", pool="p", policy_class="batch", gate="spare"}', value: 1}
