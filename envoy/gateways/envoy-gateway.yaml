# Warmpath in a Gateway of its own under Envoy Gateway 1.9, in front of the Service `vllm` in the
# namespace `default`. docs/how-to/gateways.md says how far it is tested.
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata: {name: llm, namespace: default}
spec:
  gatewayClassName: eg
  infrastructure:
    parametersRef: {group: gateway.envoyproxy.io, kind: EnvoyProxy, name: warmpath}
  listeners:
    - {name: http, protocol: HTTP, port: 80}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {name: llm, namespace: default}
spec:
  parentRefs: [{name: llm}]
  rules:
    - backendRefs: [{name: vllm, port: 8000}]
      timeouts: {request: 0s}
---
# The proxy's pods run in Envoy Gateway's namespace. The Role is in examples/kubernetes/rbac.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: warmpath-envoy-gateway, namespace: default}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: warmpath}
subjects:
  - {kind: ServiceAccount, name: warmpath-llm, namespace: envoy-gateway-system}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyProxy
metadata: {name: warmpath, namespace: default}
spec:
  shutdown: {drainTimeout: 600s}
  bootstrap:
    type: Merge
    value: |
      # Without this, Envoy keeps the memory of its largest burst of bodies.
      memory_allocator_manager: {bytes_to_release: 67108864, memory_release_interval: 1s}
  provider:
    type: Kubernetes
    kubernetes:
      envoyServiceAccount: {name: warmpath-llm}
      envoyDeployment:
        initContainers:
          - name: warmpath-module
            image: warmpath:0.1.0
            args: [wasm, --out, /run/warmpath/warmpath.wasm]
            securityContext: &confined
              # Envoy's user, which may then use the socket.
              runAsUser: 65532
              runAsGroup: 65532
              runAsNonRoot: true
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
              seccompProfile: {type: RuntimeDefault}
            volumeMounts:
              - {name: warmpath, mountPath: /run/warmpath}
          - name: warmpath-shim
            image: warmpath:0.1.0
            restartPolicy: Always
            args: [shim, --link, /run/warmpath/link.sock, --admin, "0.0.0.0:9190"]
            env:
              - name: WARMPATH_NODE
                valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            ports:
              - {name: warmpath-admin, containerPort: 9190}
            readinessProbe:
              httpGet: {path: /ready, port: 9190}
              periodSeconds: 2
            livenessProbe:
              httpGet: {path: /metrics, port: 9190}
              timeoutSeconds: 5
            resources:
              requests: {cpu: 250m, memory: 256Mi}
            securityContext: *confined
            volumeMounts:
              - {name: warmpath, mountPath: /run/warmpath}
              - {name: warmpath-token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
        container:
          volumeMounts:
            - {name: warmpath, mountPath: /run/warmpath, readOnly: true}
        pod:
          volumes:
            - {name: warmpath, emptyDir: {}}
            # Envoy Gateway mounts no token for the API server.
            - name: warmpath-token
              projected:
                sources:
                  - serviceAccountToken: {path: token}
                  - configMap: {name: kube-root-ca.crt}
                  - downwardAPI:
                      items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
metadata: {name: warmpath, namespace: default}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: Gateway, name: llm}]
  headers:
    # Codex sends session_id.
    withUnderscoresAction: Allow
    # Clients cannot choose a destination.
    earlyRequestHeaders:
      remove: [x-gateway-destination-endpoint, x-warmpath-attempt]
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata: {name: warmpath, namespace: default}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: llm}]
  # Envoy's override_host.
  loadBalancer:
    type: RoundRobin
    endpointOverride:
      extractFrom: [{header: x-gateway-destination-endpoint}]
  timeout:
    tcp: {connectTimeout: 2s}
    http:
      # An unstreamed reply sends nothing until it is complete.
      streamIdleTimeout: 1800s
      # Below uvicorn's five seconds, so that no connection is reused just as it closes.
      connectionIdleTimeout: 4s
  circuitBreaker:
    maxConnections: 100000
    maxPendingRequests: 100000
    maxParallelRequests: 100000
    maxParallelRetries: 100000
  # A request that a replica may have started on is never retried.
  retry:
    numRetries: 1
    retryOn:
      triggers: [connect-failure, retriable-status-codes]
      httpStatusCodes: [429, 503]
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyPatchPolicy
metadata: {name: warmpath, namespace: default}
spec:
  targetRef: {group: gateway.networking.k8s.io, kind: Gateway, name: llm}
  type: JSONPatch
  jsonPatches:
    - type: type.googleapis.com/envoy.config.cluster.v3.Cluster
      name: warmpath-shim
      operation:
        op: add
        path: ""
        value:
          name: warmpath-shim
          type: STATIC
          connect_timeout: 1s
          load_assignment:
            cluster_name: warmpath-shim
            endpoints:
              - lb_endpoints:
                  - endpoint:
                      address:
                        pipe: {path: /run/warmpath/link.sock}
          typed_extension_protocol_options:
            envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
              "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
              explicit_http_config:
                http2_protocol_options:
                  connection_keepalive: {interval: 10s, timeout: 10s}

    - type: type.googleapis.com/envoy.config.listener.v3.Listener
      # NAMESPACE/GATEWAY/LISTENER, or tcp-80 under the runtime flag XDSNameSchemeV2.
      name: default/llm/http
      operation:
        # Just ahead of the router, and so behind authentication and rate limits.
        op: add
        jsonPath: "..http_filters[?(@.name == 'envoy.filters.http.router')]"
        value:
          name: warmpath
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
            config:
              name: warmpath
              # Without this, a request hangs while the filter waits for its body.
              allow_on_headers_stop_iteration: true
              failure_policy: FAIL_RELOAD
              reload_config: {backoff: {base_interval: 0.002s}}
              vm_config:
                vm_id: warmpath
                runtime: envoy.wasm.runtime.v8
                code: {local: {filename: /run/warmpath/warmpath.wasm}}
              configuration:
                "@type": type.googleapis.com/google.protobuf.StringValue
                value: |
                  discovery:
                    kubernetes: {service: vllm, namespace: default}
                  envoy: {eds: false}

    - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
      name: default/llm/http
      # Above max_body_bytes, so that the filter is the one to refuse.
      operation: {op: add, jsonPath: ".virtual_hosts[*].routes[*]", path: /request_body_buffer_limit, value: 35651584}

    # Accept the requests that engines accept. nginx sends HTTP/1.0 by default.
    - type: type.googleapis.com/envoy.config.listener.v3.Listener
      name: default/llm/http
      operation:
        op: add
        jsonPath: &manager "..filters[?(@.name == 'envoy.filters.network.http_connection_manager')].typed_config"
        path: /http_protocol_options
        value:
          accept_http_10: true
          default_host_for_http_10: warmpath
          # Ignore an offer to upgrade to anything but a WebSocket, instead of refusing it.
          ignore_http_11_upgrade: [{safe_regex: {regex: "[^wW].*"}}]
    - type: type.googleapis.com/envoy.config.listener.v3.Listener
      name: default/llm/http
      operation: {op: add, jsonPath: *manager, path: /max_request_headers_kb, value: 128}
    - type: type.googleapis.com/envoy.config.listener.v3.Listener
      name: default/llm/http
      operation: {op: add, jsonPath: *manager, path: /common_http_protocol_options/max_headers_count, value: 1000}
