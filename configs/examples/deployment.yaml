# The annotation is the only line that is here for warmpod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  replicas: 2
  selector:
    matchLabels:
      app: llm
  template:
    metadata:
      labels:
        app: llm
      annotations:
        warmpod.io/snapshot: auto
    spec:
      containers:
        - name: server
          image: registry.example/llm-server:1.0
          ports:
            - containerPort: 8000
          readinessProbe:
            httpGet:
              path: /health
              port: 8000
            periodSeconds: 1
          resources:
            limits:
              nvidia.com/gpu: 1
              # A capture copies GPU memory into the container's RAM for a moment.
              memory: 96Gi
          volumeMounts:
            - name: model
              mountPath: /model
              readOnly: true
      volumes:
        - name: model
          persistentVolumeClaim:
            claimName: model
