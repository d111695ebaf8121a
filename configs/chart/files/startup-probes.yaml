# A restored pod is Ready only at its next startup probe. This makes the kubelet send one every
# second in each pod that uses warmpod, and allows as many more failures, so a cold pod has the same
# time to start. The chart installs it where the cluster has this API.
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: warmpod-startup-probes
spec:
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - name: may-be-restored
      expression: >-
        object.metadata.?annotations[?'warmpod.io/snapshot'].orValue(
        object.metadata.?annotations[?'warmpod.io/from'].hasValue() ? 'restore' : 'off'
        ).trim().lowerAscii() in ['auto', 'restore', 'true', 'yes', 'on', 'enabled']
    # The kubelet has made a mirror pod's containers already.
    - name: not-a-mirror
      expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          Object{spec: Object.spec{containers: object.spec.containers.filter(c,
          has(c.startupProbe) && c.startupProbe.periodSeconds > 1 &&
          c.startupProbe.periodSeconds * c.startupProbe.failureThreshold < 2147483648
          ).map(c, Object.spec.containers{
          name: c.name,
          startupProbe: Object.spec.containers.startupProbe{
          periodSeconds: 1,
          failureThreshold: c.startupProbe.periodSeconds * c.startupProbe.failureThreshold
          }})}}
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: warmpod-startup-probes
spec:
  policyName: warmpod-startup-probes
