# Envoy for a pod. It takes its filter from filter.yaml, and has an admin address for `drain`.
# To write this file again, in place of any edits:
#
#   warmpath envoy-config --kubernetes filter.yaml > envoy.yaml

node: {id: warmpath, cluster: warmpath}

admin:
  address:
    socket_address: {address: "127.0.0.1", port_value: 9901}

bootstrap_extensions:
  - name: envoy.bootstrap.internal_listener
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.bootstrap.internal_listener.v3.InternalListener

static_resources:
  listeners:
    - name: warmpath
      address:
        socket_address: {address: "0.0.0.0", port_value: 8080}
      traffic_direction: INBOUND
      # Envoy reads this much from each connection in turn, so small requests wait less behind uploads.
      per_connection_buffer_limit_bytes: 131072
      # A relayed stream does not wait for its client, so one that stops reading is dropped.
      per_connection_buffer_high_watermark_timeout: 60s
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: warmpath
                stream_idle_timeout: 1800s
                request_headers_timeout: 60s
                generate_request_id: false
                # A client's address is its tenant, so it must not come from x-forwarded-for.
                use_remote_address: true
                skip_xff_append: true
                access_log:
                  - name: envoy.access_loggers.file
                    # Log one line for each request, even if it was retried.
                    filter:
                      extension_filter:
                        name: envoy.access_loggers.extension_filters.cel
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                          expression: "response.code_details != 'internal_redirect'"
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.file.v3.FileAccessLog
                      path: "/dev/stdout"
                      log_format:
                        json_format:
                          time: "%START_TIME%"
                          method: "%REQ(:METHOD)%"
                          path: "%PATH(NQ)%"
                          status: "%RESPONSE_CODE%"
                          flags: "%RESPONSE_FLAGS%"
                          duration_ms: "%DURATION%"
                          upstream: '%COALESCE({"operators": [{"command": "FILTER_STATE", "param": "wasm.warmpath_upstream:PLAIN"}, "UPSTREAM_HOST"]})%'
                          request_id: "%FILTER_STATE(wasm.warmpath_request_id:PLAIN)%"
                          model: "%FILTER_STATE(wasm.warmpath_model:PLAIN)%"
                          tenant: "%FILTER_STATE(wasm.warmpath_tenant:PLAIN)%"
                          class: "%FILTER_STATE(wasm.warmpath_class:PLAIN)%"
                          replica: "%FILTER_STATE(wasm.warmpath_replica:PLAIN)%"
                          reason: "%FILTER_STATE(wasm.warmpath_reason:PLAIN)%"
                          prompt_tokens: "%FILTER_STATE(wasm.warmpath_prompt_tokens:PLAIN)%"
                          cached_tokens: "%FILTER_STATE(wasm.warmpath_cached_tokens:PLAIN)%"
                          queue_ms: "%FILTER_STATE(wasm.warmpath_queue_ms:PLAIN)%"
                          queue_cause: "%FILTER_STATE(wasm.warmpath_queue_cause:PLAIN)%"
                          attempts: "%FILTER_STATE(wasm.warmpath_attempts:PLAIN)%"
                          first_token_ms: "%FILTER_STATE(wasm.warmpath_first_token_ms:PLAIN)%"
                upgrade_configs: [{upgrade_type: websocket}]
                # Accept the requests that engines accept. nginx sends HTTP/1.0 by default.
                http_protocol_options:
                  accept_http_10: true
                  default_host_for_http_10: warmpath
                  # Ignore an offer to upgrade to anything but a WebSocket, instead of refusing it.
                  ignore_http_11_upgrade: [{safe_regex: {regex: "[^wW].*"}}]
                max_request_headers_kb: 128
                common_http_protocol_options: {max_headers_count: 1000}
                http2_protocol_options:
                  max_concurrent_streams: 10000
                  initial_stream_window_size: 1048576
                # Clients cannot choose a destination.
                early_header_mutation_extensions:
                  - name: envoy.http.early_header_mutation.header_mutation
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
                      mutations:
                        - remove: x-gateway-destination-endpoint
                        - remove: x-warmpath-attempt
                http_filters: &filters
                  # Retries a request when Warmpath's filter marks its reply as failed.
                  - name: warmpath-retry
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.custom_response.v3.CustomResponse
                      custom_response_matcher:
                        matcher_tree:
                          input: &mark
                            name: mark
                            typed_config:
                              "@type": type.googleapis.com/envoy.type.matcher.v3.HttpResponseHeaderMatchInput
                              header_name: x-warmpath-retry
                          exact_match_map:
                            map:
                              "true":
                                action:
                                  name: retry
                                  typed_config:
                                    "@type": type.googleapis.com/envoy.extensions.http.custom_response.redirect_policy.v3.RedirectPolicy
                                    redirect_action: {host_redirect: warmpath.retry}
                  - name: warmpath
                    config_discovery:
                      type_urls:
                        - type.googleapis.com/envoy.extensions.common.matching.v3.ExtensionWithMatcher
                        - type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
                      config_source:
                        path_config_source:
                          path: /etc/warmpath/filter/filter.yaml
                          # Kubernetes changes a ConfigMap by moving a link in its directory.
                          watched_directory: {path: /etc/warmpath/filter}
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                      suppress_envoy_headers: true
                route_config:
                  virtual_hosts:
                    - name: warmpath
                      domains: ["*"]
                      routes: &routes
                        # A streamed request takes this route, while the filter relays its reply.
                        - name: warmpath-relayed
                          match: &relayed
                            prefix: /
                            headers: [{name: x-gateway-destination-endpoint, string_match: {exact: warmpath-relay}}]
                          # The filter keeps the stream active, unless it has crashed.
                          route: {cluster: warmpath-relay, timeout: 0s, idle_timeout: 45s}
                        # Any other takes this route once the filter has picked its replica.
                        - name: warmpath
                          match: &addressed
                            prefix: /
                            headers: [{name: x-gateway-destination-endpoint, present_match: true}]
                          # A retried request starts on this route, and must keep its own status.
                          typed_per_filter_config: &restarted
                            warmpath-retry:
                              "@type": type.googleapis.com/envoy.config.route.v3.FilterConfig
                              disabled: true
                          # Above max_body_bytes, so that the filter is the one to refuse.
                          request_body_buffer_limit: 35651584
                          route: &route
                            cluster: warmpath
                            timeout: 0s
                            # An unstreamed reply sends nothing until it is complete.
                            idle_timeout: 1800s
                            auto_host_rewrite: true
                            # Retry only requests that no replica has started on. The retry goes to
                            # the next host that the filter names, usually the re-entry listener.
                            retry_policy: &retry
                              retry_on: connect-failure,retriable-status-codes
                              retriable_status_codes: [429]
                              num_retries: 1
                              retry_back_off: {base_interval: 0.001s}
                        # Until then, a request is on this route. Its name must end with -waiting.
                        - name: warmpath-waiting
                          match: {prefix: /}
                          request_body_buffer_limit: 35651584
                          route: &waiting
                            cluster: warmpath
                            # Just over the longest wait in a queue. It frees the requests that a
                            # crashed filter was holding.
                            idle_timeout: 1202s
                            # For an older module, which leaves requests on this route.
                            timeout: 0s
                            auto_host_rewrite: true
                            retry_policy: *retry
                    # The same routes, for a request that starts again after a crash.
                    - name: warmpath-restarted
                      domains: [warmpath.retry]
                      typed_per_filter_config: *restarted
                      routes: *routes
                # Envoy's own errors, in a shape that OpenAI's and Anthropic's clients both read.
                local_reply_config: &errors
                  mappers:
                    # Marks the time-out of a request that a crashed filter was holding.
                    - filter:
                        extension_filter:
                          name: envoy.access_loggers.extension_filters.cel
                          typed_config:
                            "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                            expression: >-
                              response.code == 504 && request.method == 'POST' && request.host != 'warmpath.retry'
                              && 'x-warmpath-attempt' in request.headers
                              && !('x-gateway-destination-endpoint' in request.headers)
                      headers_to_add: [{header: {key: x-warmpath-retry, value: "true"}}]
                    - &api_errors
                      filter:
                        extension_filter:
                          name: envoy.access_loggers.extension_filters.cel
                          typed_config:
                            "@type": type.googleapis.com/envoy.extensions.access_loggers.filters.cel.v3.ExpressionFilter
                            # A reply from the filter has a content type, and is left alone.
                            expression: "!('content-type' in response.headers)"
                      body_format_override:
                        json_format:
                          type: error
                          error: {type: api_error, message: "%LOCAL_REPLY_BODY%", code: "%RESPONSE_FLAGS_LONG%"}

    # A request that its replica refused comes back here, to be decided again.
    # Keep this listener on loopback: the filter trusts the headers on its route.
    - name: warmpath-reentry
      address:
        socket_address: {address: "127.0.0.1", port_value: 9191}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: warmpath_reentry
                # With room for the headers that the filter adds.
                max_request_headers_kb: 256
                common_http_protocol_options: {max_headers_count: 1100}
                stream_idle_timeout: 1800s
                generate_request_id: false
                upgrade_configs: [{upgrade_type: websocket}]
                early_header_mutation_extensions:
                  - name: envoy.http.early_header_mutation.header_mutation
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
                      mutations:
                        - remove: x-gateway-destination-endpoint
                http_filters: *filters
                route_config:
                  virtual_hosts:
                    - name: warmpath-reentry
                      domains: ["*"]
                      routes: &reentry_routes
                        - name: warmpath-reentry-running
                          match: *addressed
                          typed_per_filter_config: *restarted
                          request_body_buffer_limit: 35651584
                          route: *route
                        - name: warmpath-reentry
                          match: {prefix: /}
                          request_body_buffer_limit: 35651584
                          route: *waiting
                    - name: warmpath-restarted
                      domains: [warmpath.retry]
                      typed_per_filter_config: *restarted
                      routes: *reentry_routes
                local_reply_config: *errors

    # The filter sends streamed requests through this listener, so that a replica's death resets a
    # stream here, and not the client's. It has no port.
    - name: warmpath-relay
      internal_listener: {}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: warmpath_relay
                max_request_headers_kb: 256
                common_http_protocol_options: {max_headers_count: 1100}
                stream_idle_timeout: 0s
                delayed_close_timeout: 0s
                generate_request_id: false
                http_filters: *filters
                route_config:
                  virtual_hosts:
                    - name: warmpath-relay
                      domains: ["*"]
                      typed_per_filter_config: *restarted
                      routes:
                        # The reply that keeps a client's stream open. The filter holds back its end.
                        - name: warmpath-relay-placeholder
                          match: *relayed
                          request_headers_to_add:
                            - header: {key: x-gateway-destination-endpoint, value: warmpath-relay-byte}
                              append_action: OVERWRITE_IF_EXISTS_OR_ADD
                          route: {cluster: warmpath-relay, timeout: 0s}
                        - name: warmpath-relay-byte
                          match:
                            prefix: /
                            headers: [{name: x-gateway-destination-endpoint, string_match: {exact: warmpath-relay-byte}}]
                          typed_per_filter_config:
                            warmpath:
                              "@type": type.googleapis.com/envoy.config.route.v3.FilterConfig
                              disabled: true
                          direct_response: {status: 200, body: {inline_string: "."}}
                        # The filter retries these itself.
                        - name: warmpath-relay-leg
                          match: {prefix: /}
                          request_body_buffer_limit: 35651584
                          route: {cluster: warmpath, timeout: 0s, idle_timeout: 1800s, auto_host_rewrite: true}
                local_reply_config:
                  mappers: [*api_errors]

  clusters:
    - name: warmpath
      type: EDS
      eds_cluster_config:
        service_name: default
        eds_config:
          # Keep this short: listeners wait for EDS, and the shim waits for the filter.
          initial_fetch_timeout: 1s
          api_config_source:
            api_type: GRPC
            grpc_services:
              - envoy_grpc:
                  cluster_name: "warmpath-shim"
                  retry_policy:
                    retry_back_off: {base_interval: 0.1s, max_interval: 0.5s}
      load_balancing_policy:
        policies:
          - typed_extension_config:
              name: envoy.load_balancing_policies.override_host
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.override_host.v3.OverrideHost
                override_host_sources: [{header: x-gateway-destination-endpoint}]
                fallback_policy:
                  policies:
                    - typed_extension_config:
                        name: envoy.load_balancing_policies.round_robin
                        typed_config:
                          "@type": type.googleapis.com/envoy.extensions.load_balancing_policies.round_robin.v3.RoundRobin
      connect_timeout: 2s
      circuit_breakers:
        thresholds:
          - {max_connections: 100000, max_pending_requests: 100000, max_requests: 100000, max_retries: 100000}
      # Notices a replica whose machine vanished in the middle of an answer.
      upstream_connection_options:
        tcp_keepalive: {keepalive_time: 30, keepalive_interval: 10, keepalive_probes: 3}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # Below uvicorn's five seconds, so that no connection is reused just as it closes.
          common_http_protocol_options: {idle_timeout: 4s}
          explicit_http_config: {http_protocol_options: {}}
      # The shim gives https replicas the metadata that these entries match.
      transport_socket_matches:
        - name: tls
          match: {tls: true}
          transport_socket:
            name: envoy.transport_sockets.tls
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
              auto_host_sni: true
              auto_sni_san_validation: true
              common_tls_context:
                tls_params: {tls_maximum_protocol_version: TLSv1_3}
                validation_context:
                  trusted_ca: {filename: "/etc/ssl/certs/ca-certificates.crt"}

    - name: "warmpath-shim"
      type: STATIC
      connect_timeout: 1s
      load_assignment:
        cluster_name: "warmpath-shim"
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    pipe: {path: "/run/warmpath/link.sock"}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options:
              connection_keepalive: {interval: 10s, timeout: 10s}

    - name: warmpath-relay
      type: STATIC
      load_assignment:
        cluster_name: warmpath-relay
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {envoy_internal_address: {server_listener_name: warmpath-relay}}}
      # A stream has two connections here.
      circuit_breakers:
        thresholds:
          - {max_connections: 300000, max_pending_requests: 300000, max_requests: 300000}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          common_http_protocol_options: {idle_timeout: 30s}
          explicit_http_config: {http_protocol_options: {}}

# Without this, Envoy keeps the memory of its largest burst of bodies.
memory_allocator_manager: {bytes_to_release: 67108864, memory_release_interval: 1s}

overload_manager:
  resource_monitors:
    - name: envoy.resource_monitors.global_downstream_max_connections
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig
        max_active_downstream_connections: 100000
