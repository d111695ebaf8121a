{{- if .Values.startupTaint }}
{{- $name := printf "%s-untaint" .Release.Name }}
# A node may not change its own taints, so the chart's pod does. The policy allows it nothing else.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name | quote }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name | quote }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name | quote }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name | quote }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: by-the-chart
      expression: {{ printf "request.userInfo.username == 'system:serviceaccount:%s:%s'" .Release.Namespace $name | quote }}
  validations:
    - message: The pod may change only its own node.
      expression: "request.userInfo.extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]"
    - message: The pod may only remove its startup taint.
      expression: >-
        object.spec.?taints.orValue([]) ==
        oldObject.spec.?taints.orValue([]).filter(taint, taint.key != {{ .Values.startupTaint | quote }})
        && ['labels', 'annotations', 'ownerReferences', 'finalizers'].all(field,
        dyn(object.metadata)[?field] == dyn(oldObject.metadata)[?field])
        && object.spec.?unschedulable == oldObject.spec.?unschedulable
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name | quote }}
spec:
  policyName: {{ $name | quote }}
  validationActions: [Deny]
{{- end }}
