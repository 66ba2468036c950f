# Envoy with Warmpath, in front of the Service `vllm` of the same namespace. See docs/how-to/kubernetes.md.
#
#   kubectl create secret generic warmpath-peers \
#     --from-literal PEERS_KEY="$(openssl rand -hex 32)" \
#     --from-literal REDIS_PASSWORD="$(openssl rand -hex 32)"
#   kubectl apply -f examples/kubernetes/rbac.yaml
#   kubectl apply -k envoy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

# Build packaging/Dockerfile, push it, and name it here.
# images:
#   - {name: warmpath, newName: YOUR_REGISTRY/warmpath}

resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml
  - redis.yaml

configMapGenerator:
  # Its name follows its content, so a change replaces the pods.
  - name: warmpath-envoy
    files: [envoy.yaml, drain]
  # Its name stays, so a change reaches the pods that are running.
  - name: warmpath-filter
    files: [filter.yaml]
    options: {disableNameSuffixHash: true}
