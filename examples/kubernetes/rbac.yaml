# What the shim needs to follow a Service or an InferencePool in its own namespace.
apiVersion: v1
kind: ServiceAccount
metadata: {name: warmpath}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: warmpath}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
  - {apiGroups: [inference.networking.k8s.io], resources: [inferencepools], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: warmpath}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: warmpath}
subjects:
  - {kind: ServiceAccount, name: warmpath}
