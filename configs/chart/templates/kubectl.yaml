{{- if ne (toString .Values.kubectlPlugin) "false" }}
{{ .Files.Get "files/cluster.yaml" }}
{{- end }}
