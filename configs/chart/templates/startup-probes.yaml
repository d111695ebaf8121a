{{- $policy := .Files.Get "files/startup-probes.yaml" }}
{{- $group := "admissionregistration.k8s.io" }}
{{- if ne (toString .Values.shortenStartupProbes) "false" }}
{{- if .Capabilities.APIVersions.Has (printf "%s/v1/MutatingAdmissionPolicy" $group) }}
{{ $policy | replace "/v1beta1" "/v1" }}
{{- else if .Capabilities.APIVersions.Has (printf "%s/v1beta1/MutatingAdmissionPolicy" $group) }}
{{ $policy }}
{{- end }}
{{- end }}
