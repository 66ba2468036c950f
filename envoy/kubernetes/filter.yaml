# The filter of every listener. Warmpath's document is at the end.
# Envoy takes up a change without closing a connection, and refuses an invalid one.
resources:
  - "@type": type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig
    name: warmpath
    typed_config:
      "@type": type.googleapis.com/envoy.extensions.common.matching.v3.ExtensionWithMatcher
      # A marked reply goes around the filter, because a crashed one would fail it.
      xds_matcher:
        matcher_tree:
          input:
            name: mark
            typed_config:
              "@type": type.googleapis.com/envoy.type.matcher.v3.HttpResponseHeaderMatchInput
              header_name: x-warmpath-retry
          exact_match_map:
            map:
              "true":
                action:
                  name: skip
                  typed_config:
                    "@type": type.googleapis.com/envoy.extensions.filters.common.matcher.action.v3.SkipFilter
      extension_config:
        name: warmpath
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          config:
            name: warmpath
            # Without this, a request hangs while the filter waits for its body.
            allow_on_headers_stop_iteration: true
            failure_policy: FAIL_RELOAD
            # By default, a second crash within a second or so fails requests until that is over.
            reload_config: {backoff: {base_interval: 0.002s}}
            vm_config:
              vm_id: warmpath
              runtime: envoy.wasm.runtime.v8
              code: {local: {filename: /run/warmpath/warmpath.wasm}}
            configuration:
              "@type": type.googleapis.com/google.protobuf.StringValue
              value: |
                discovery:
                  kubernetes: {service: vllm}
                # The pods tell each other where they have sent each conversation.
                peers: {address: "warmpath-redis:6379", key: {env: PEERS_KEY}}
                redis: {password: {env: REDIS_PASSWORD}}
                # The access log then has each request's replica, and the reason for it.
                annotations: {access_log: true}
