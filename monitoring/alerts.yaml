# Prometheus alerts for Warmpath. Name this file under `rule_files`.
#
# Scrape each shim's admin address, with one job for the proxies of each fleet. The job may have any name.
# `critical` means that requests are failing, or that nothing shows they are not. `warning` can wait for the morning.
groups:
  - name: warmpath-proxies
    rules:
      # A job is known by having had the metric within a day, so one that is retired needs a day's silence.
      - alert: WarmpathNoProxyReady
        expr: |
          (count by (job) (last_over_time(warmpath_ready[1d])) unless on (job) warmpath_ready == 1)
          or absent_over_time(warmpath_ready[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Warmpath proxy{{ with $labels.job }} of job {{ . }}{{ end }} reports that it is ready.
          description: >-
            Send a request through a proxy to see whether clients are affected. If the shims answer,
            their /state shows whether a filter is attached and a replica answers. If they do not,
            check the processes, and that Prometheus can reach the admin address, which is loopback by default.

      # Under another job name than `warmpath`, a target is known to be a shim for a day after its last scrape.
      - alert: WarmpathShimDown
        expr: |
          up{job="warmpath"} == 0
          or (up == 0 and on (job, instance) last_over_time(warmpath_ready[1d]))
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The shim at {{ $labels.instance }} cannot be scraped.
          description: >-
            Read its log and restart it. Under `warmpath up`, Envoy may have died with it. An Envoy that
            still runs routes to the last known replicas, without discovery, class limits or late binding,
            and its gates fall back.

      # Longer than the default --drain-timeout, as a proxy that drains is not ready.
      - alert: WarmpathProxyNotReady
        expr: warmpath_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The proxy at {{ $labels.instance }} is not ready.
          description: >-
            Read its /state. If `filters` is 0, Envoy is down or cannot reach the shim, so read Envoy's log.
            Otherwise no replica answers it, or it is still draining.

      - alert: WarmpathProblem
        expr: warmpath_problems > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The proxy at {{ $labels.instance }} has a {{ $labels.part }} problem.
          description: >-
            `warmpath status` and /state give the cause.
            {{ if eq $labels.part "link" -}}
            A filter has another link version, and runs as if there were no shim. Deploy both from one release.
            {{- else if eq $labels.part "config" -}}
            The watched file was rejected, and the last good one runs. Mend it before the next restart, with `warmpath check`.
            {{- else if eq $labels.part "tracing" -}}
            Spans cannot be exported, which does not affect requests. Check the collector and its address.
            {{- else if eq $labels.part "secrets" -}}
            A secret that the document names is empty or cannot be read. Put it back; no restart is needed.
            {{- else if eq $labels.part "batch" -}}
            Batch jobs are held up, and lose nothing meanwhile. Check that their store is reachable and has room.
            {{- else if eq $labels.part "aliases" -}}
            An alias names a model that no replica serves, so that side or fallback gets no requests. Check its spelling.
            {{- end }}

      # The second half finds a proxy that has Redis, but not the server or the keys that the others use.
      - alert: WarmpathPeersCutOff
        expr: |
          warmpath_peers_connected == 0
          or (warmpath_peers == 0 and on (job, pool) sum by (job, pool) (warmpath_peers_connected) > 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The proxy at {{ $labels.instance }} does not hear its peers in pool {{ $labels.pool }}.
          description: >-
            It routes without knowing where the others put their prompts, so cache hits fall. Check that it
            can reach Redis, and that all proxies have the same `peers.address` and `peers.key_prefix`.

  - name: warmpath-replicas
    rules:
      # An empty pool is a fault only if requests wait for it. One that scales up from zero gets 15 minutes.
      - alert: WarmpathNoReplicaUp
        expr: |
          (
            count by (job, pool) (warmpath_replica_up)
            or max by (job, pool) (max_over_time(warmpath_deployment_queued_queries[1m])) > 0
          )
          unless on (job, pool) warmpath_replica_up == 1
          unless on (job, pool) max by (job, pool) (min_over_time(warmpath_recommended_replicas[15m])) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of pool {{ $labels.pool }} is up.
          description: >-
            Its requests fail, or wait until their deadline. /state gives each replica's `problem`. If it
            lists no replica, check the pool's source and the autoscaler. Otherwise check the engines
            and the network to them.

      # Long enough for an engine to load its model. One proxy that cannot reach it is enough.
      - alert: WarmpathReplicaDown
        expr: |
          min by (job, pool, replica) (warmpath_replica_up) == 0
          and on (job, pool) warmpath_replica_up == 1
          unless on (job, pool, replica) warmpath_replica_draining == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.replica }} of pool {{ $labels.pool }} does not answer.
          description: >-
            The others carry its load. /state gives its `problem`. Restart the engine, or take it out of
            the pool. If only some proxies miss it, check the network between them.

      # An average, as a replica stops ailing for a while each time that it answers a trial.
      - alert: WarmpathReplicaAiling
        expr: max by (job, pool, replica) (avg_over_time(warmpath_replica_ailing[5m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.replica }} of pool {{ $labels.pool }} fails requests or sits on them.
          description: >-
            It is passed over, but still gets trial requests. Take it out with
            `warmpath drain {{ reReplaceAll "@[0-9]+$" "" $labels.replica }} --pool {{ $labels.pool }}`, read the
            engine's log and restart it. Then undo the drain with `warmpath resume`.

      - alert: WarmpathDiscoveryProblem
        expr: max by (job, pool) (warmpath_discovery_problems) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The source of the replicas of pool {{ $labels.pool }} is down, or says something malformed.
          description: >-
            The last good targets stay, so replicas that come or go may be missed. /state lists the
            pool's `problems`. Mend the source before the next rollout or change of scale.

  - name: warmpath-requests
    rules:
      - alert: WarmpathRequestsFailing
        expr: |
          sum by (job, pool) (rate(warmpath_replica_failures_total[5m]))
            / sum by (job, pool) (rate(warmpath_requests_total[5m])) > 0.05
          and sum by (job, pool) (increase(warmpath_replica_failures_total[5m])) >= 5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Replicas fail {{ $value | humanizePercentage }} of the requests of pool {{ $labels.pool }}.
          description: >-
            They answer with a 5xx or reset the connection. Find them by `warmpath_replica_failures_total`
            and read their logs. Drain them if they are few. If all fail, look for a recent rollout, or
            for one kind of request that breaks the engine.

      # Left out: the client's own mistakes, and what quotas, gates and no-queue hints are meant to refuse.
      - record: job:warmpath_unwanted_refusals:rate5m
        expr: |
          sum by (job) (rate(warmpath_refusals_total{
            reason!~"no_bucket|invalid_slo|invalid_api_key|control_route_closed|model_not_found|no_pool|invalid_reservation|request_too_large",
            reason!~"model_required|untrusted_field|unreadable_body|unsupported_.*|unknown_policy_class|invalid_encoding|upload_timeout",
            reason!~"quota_exhausted|quota_too_small|gate_closed|gate_dropped|queueing_declined"
          }[5m]))

      - alert: WarmpathRequestsRefused
        expr: |
          job:warmpath_unwanted_refusals:rate5m
            / (job:warmpath_unwanted_refusals:rate5m + sum by (job) (rate(warmpath_num_router_requests_total[5m]))) > 0.05
          and job:warmpath_unwanted_refusals:rate5m * 300 >= 5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Warmpath refuses {{ $value | humanizePercentage }} of the requests of job {{ $labels.job }}.
          description: >-
            See the `reason` of `warmpath_refusals_total`. A full queue, a class's limit, `queue_timeout` and
            `replica_backpressure` mean overload, so add replicas or shed batch work. For `no_replica`,
            `pool_unavailable` and `fleet_unknown`, check the pool's source. For `gate_error`, check the quota's Redis.

      # 16.384 is a bucket's edge, so the test is exact. A class with a gate of its own is meant to wait.
      # Leave out other batch classes with a matcher on `policy_class`.
      - alert: WarmpathQueueWaitLong
        expr: |
          histogram_quantile(0.9,
            sum by (job, pool, profile, policy_class, le) (rate(warmpath_queue_wait_seconds_bucket[5m]))
          ) > 16.384
          and sum by (job, pool, profile, policy_class) (increase(warmpath_queue_wait_seconds_count[5m])) >= 10
          unless on (job, pool, profile, policy_class) warmpath_dispatch_budget
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Of the requests that wait in class {{ $labels.policy_class }} of pool {{ $labels.pool }}, over a tenth wait more than 16 s.
          description: >-
            The pool is short of capacity, or the class of its share. Add replicas, raise the class's
            `quantum`, or set `queue_timeout` to shed load. If the replicas have little to do, look for a
            shut gate, or a `max_ongoing_requests` or threshold that is too low.

      # Means, which do not depend on the buckets. A pool that only observes does not place its requests.
      - alert: WarmpathFirstTokenAbovePrediction
        expr: |
          sum by (job, pool) (rate(warmpath_first_token_seconds_sum[10m]))
            / sum by (job, pool) (rate(warmpath_first_token_seconds_count[10m]))
          > 0.5 + 2 * sum by (job, pool) (rate(warmpath_predicted_first_token_seconds_sum[10m]))
            / sum by (job, pool) (rate(warmpath_predicted_first_token_seconds_count[10m]))
          and sum by (job, pool) (increase(warmpath_first_token_seconds_count[10m])) >= 30
          unless on (job, pool) warmpath_observe_only == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: First tokens in pool {{ $labels.pool }} take {{ $value | humanizeDuration }} on average, over twice the prediction.
          description: >-
            Warmpath routes on a wrong picture of the fleet. If the engines report fewer cache hits than it
            predicts, check `cache_tokens` or turn on cache events. Otherwise look for requests that bypass
            it, proxies that do not hear each other, and engines that preempt for want of cache.

  - name: warmpath-gates
    rules:
      - alert: WarmpathGateSourceLost
        expr: min by (job, pool, profile, policy_class, gate) (warmpath_gate_metric_source_available) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Gate {{ $labels.gate }} of pool {{ $labels.pool }}{{ with $labels.policy_class }}, class {{ . }},{{ end }} has lost its source.
          description: >-
            It falls back, and so may admit everything or nothing. /state gives its `problem` and what it does
            `in_an_outage`. Restore its Prometheus, Redis or endpoint, or mend a query that returns no samples.

      # Its refusals are `gate_closed`, which WarmpathRequestsRefused leaves out.
      - alert: WarmpathPoolShutByGate
        expr: |
          min by (job, pool, gate) (
            warmpath_gate_metric_source_available{policy_class=""} == 0
            and ignoring (inference_pool) warmpath_dispatch_budget == 0
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Gate {{ $labels.gate }} has lost its source and shuts pool {{ $labels.pool }}.
          description: >-
            It guards the whole pool, and its fallback is closed. /state gives its `problem`. Restore the
            source, or change the gate's `fallback` to let requests through meanwhile.
