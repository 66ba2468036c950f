# A plain Envoy that asks `warmpath picker` where each request goes, as an inference gateway does.

static_resources:
  listeners:
    - name: gateway
      address:
        socket_address: {address: 127.0.0.1, port_value: 8080}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: gateway
                stream_idle_timeout: 1800s
                generate_request_id: false
                # A client's address is its tenant, so it must not come from x-forwarded-for.
                use_remote_address: true
                # Accept the requests that engines accept. nginx sends HTTP/1.0 by default.
                http_protocol_options:
                  accept_http_10: true
                  default_host_for_http_10: warmpath
                  # Ignore an offer to upgrade to anything but a WebSocket, instead of refusing it.
                  ignore_http_11_upgrade: [{safe_regex: {regex: "[^wW].*"}}]
                max_request_headers_kb: 128
                common_http_protocol_options: {max_headers_count: 1000}
                http_filters:
                  - name: envoy.filters.http.ext_proc
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service: {envoy_grpc: {cluster_name: picker}}
                      # Leave this false: without the picker, a client could name any host to dial.
                      failure_mode_allow: false
                      # Above the longest wait that a queue can have. It applies to BUFFERED bodies.
                      message_timeout: 1202s
                      request_attributes: [source.address]
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: FULL_DUPLEX_STREAMED
                        response_trailer_mode: SEND
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
                      suppress_envoy_headers: true
                route_config:
                  virtual_hosts:
                    - name: replicas
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          request_body_buffer_limit: 34603008
                          route: {cluster: replicas, timeout: 0s}

  clusters:
    - name: replicas
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      original_dst_lb_config: {use_http_header: true, http_header_name: x-gateway-destination-endpoint}
      connect_timeout: 2s
      circuit_breakers: &limits
        thresholds:
          - {max_connections: 100000, max_pending_requests: 100000, max_requests: 100000, max_retries: 100000}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # Below uvicorn's five seconds, so that no connection is reused just as it closes.
          common_http_protocol_options: {idle_timeout: 4s}
          explicit_http_config: {http_protocol_options: {}}

    - name: picker
      type: STATIC
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9002}}}
      # Each open request has a stream to the picker, and Envoy allows 1,024 by default.
      circuit_breakers: *limits
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      # Like the gateways, this does not verify the picker's certificate.
      transport_socket:
        name: envoy.transport_sockets.tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
