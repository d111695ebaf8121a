# What `kubectl warmpod` needs in a cluster. The chart installs it. Without the chart:
#   kubectl apply -f cluster.yaml
# Capture and restore work without it.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: snapshotreports.warmpod.io
spec:
  group: warmpod.io
  scope: Namespaced
  names: {kind: SnapshotReport, plural: snapshotreports, singular: snapshotreport}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: One node's snapshots and starts in one namespace. It has the node's name.
          type: object
          properties:
            snapshots:
              type: array
              items: {type: object, x-kubernetes-preserve-unknown-fields: true}
            workloads:
              type: array
              items: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: snapshotrequests.warmpod.io
spec:
  group: warmpod.io
  scope: Namespaced
  names: {kind: SnapshotRequest, plural: snapshotrequests, singular: snapshotrequest}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .spec.node}
        - {name: Action, type: string, jsonPath: .spec.action}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: One command of `kubectl warmpod` for one node, and the node's answer.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [node, action]
              x-kubernetes-preserve-unknown-fields: true
              properties:
                node: {type: string, maxLength: 253}
                action: {type: string, maxLength: 32}
                names: {type: array, maxItems: 1000, items: {type: string, maxLength: 512}}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: warmpod-nodes
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [warmpod.io]
        apiVersions: ["*"]
        resources: [snapshotreports, snapshotrequests/status]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: by-a-node
      expression: "'system:nodes' in request.userInfo.groups"
  variables:
    - name: subject
      expression: "dyn(oldObject == null ? object : oldObject)"
  validations:
    - message: A node may speak only for itself.
      expression: >-
        request.userInfo.username == 'system:node:' +
        (request.resource.resource == 'snapshotreports' ?
        variables.subject.metadata.name : variables.subject.spec.node)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: warmpod-nodes
spec:
  policyName: warmpod-nodes
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: warmpod-node
rules:
  - {apiGroups: [warmpod.io], resources: [snapshotreports], verbs: [list, create, patch, delete]}
  - {apiGroups: [warmpod.io], resources: [snapshotrequests], verbs: [get, watch]}
  - {apiGroups: [warmpod.io], resources: [snapshotrequests/status], verbs: [patch]}
  # To learn that a namespace was deleted, or made anew.
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  # To learn that the owner of a save was deleted, and how many pods a Job runs at once. A Job has
  # no view without its pod template.
  - {apiGroups: [apps], resources: [statefulsets/scale], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs/status], verbs: [get]}
  # To learn the UID of the service account of a pod without a token, on Kubernetes 1.33.
  - {apiGroups: [""], resources: [warmpod], verbs: [request-serviceaccounts-token-audience]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: warmpod-node
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: warmpod-node}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: warmpod-view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - {apiGroups: [warmpod.io], resources: [snapshotreports], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: warmpod-edit
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
  - {apiGroups: [warmpod.io], resources: [snapshotreports], verbs: [get, list, watch]}
  - {apiGroups: [warmpod.io], resources: [snapshotrequests], verbs: [create, get, list, delete]}
