{{- $repository := required "Set image.repository to where you pushed the image built from configs/image/Containerfile." .Values.image.repository }}
{{- $image := printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- $store := .Values.store | default dict }}
{{- $keys := dict "state_dir" .Values.stateDir "store.shared" $store.url "store.region" $store.region "store.endpoint" $store.endpoint }}
{{- $set := list }}
{{- range $key, $value := $keys }}{{ if $value }}{{ $set = append $set (printf "%s=%s" $key $value) }}{{ end }}{{ end }}
{{- $variables := list }}
{{- range $name, $value := $store.env }}{{ $variables = append $variables (printf "%s=%s" $name $value) }}{{ end }}
{{- $tolerations := .Values.tolerations }}
{{- with .Values.startupTaint }}{{ $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}{{ end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    app.kubernetes.io/name: warmpod
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
    app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
    app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: warmpod
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: warmpod
        app.kubernetes.io/instance: {{ .Release.Name | quote }}
      annotations:
        kubectl.kubernetes.io/default-container: install
    spec:
      {{- if .Values.startupTaint }}
      serviceAccountName: {{ printf "%s-untaint" .Release.Name | quote }}
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostPID: true
      dnsPolicy: Default
      terminationGracePeriodSeconds: 5
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson $tolerations }}
      initContainers:
        - name: install
          image: {{ $image | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [on-node]
          env: &variables
            - name: WARMPOD_STATE
              value: {{ .Values.state | quote }}
            - name: WARMPOD_TIMEOUT
              value: {{ .Values.timeout | quote }}
            - name: WARMPOD_CONFIG
              {{- /* The kubelet would expand $(NAME). */}}
              value: {{ .Values.config | replace "$" "$$" | toJson }}
            - name: WARMPOD_SET
              value: {{ join "\n" $set | replace "$" "$$" | toJson }}
            - name: WARMPOD_STORE_ENV
              value: {{ join "\n" $variables | replace "$" "$$" | toJson }}
            - name: WARMPOD_TAINT
              value: {{ .Values.startupTaint | default "" | toJson }}
          securityContext:
            privileged: true
          volumeMounts:
            - {name: tokens, mountPath: /run/warmpod-tokens, readOnly: true}
            {{- if .Values.keySecret }}
            - {name: key, mountPath: /etc/warmpod-key, readOnly: true}
            {{- end }}
            {{- if $store.secret }}
            - {name: store, mountPath: /etc/warmpod-store, readOnly: true}
            {{- end }}
      containers:
        # It runs only once the install has succeeded. It is ready while the node has no drift.
        - name: reconcile
          image: {{ $image | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [on-node, watch]
          env: *variables
          resources:
            requests: {cpu: 1m, memory: 8Mi}
          securityContext:
            privileged: true
          readinessProbe:
            exec: {command: [test, -e, /run/warmpod-health/ready]}
            periodSeconds: 5
          volumeMounts:
            - {name: tokens, mountPath: /run/warmpod-tokens, readOnly: true}
            - {name: health, mountPath: /run/warmpod-health}
      volumes:
        - name: health
          emptyDir: {}
        - name: tokens
          projected:
            defaultMode: 256
            sources:
              - serviceAccountToken: {path: api}
              {{- with $store.tokenAudience }}
              - serviceAccountToken: {path: store, audience: {{ quote . }}}
              {{- end }}
        {{- with .Values.keySecret }}
        - name: key
          secret:
            secretName: {{ quote . }}
            defaultMode: 256
            items:
              - {key: cluster.key, path: cluster.key}
        {{- end }}
        {{- with $store.secret }}
        - name: store
          secret: {secretName: {{ quote . }}, defaultMode: 256}
        {{- end }}
