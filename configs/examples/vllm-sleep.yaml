# One of several models that take turns on a shared GPU. docs/guides/share-a-gpu.md has the steps.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 1
  selector:
    matchLabels:
      app: chat
  template:
    metadata:
      labels:
        app: chat
      annotations:
        warmpod.io/snapshot: auto
        warmpod.io/sleep-after: 5m
    spec:
      containers:
        - name: server
          image: vllm/vllm-openai:v0.36.0
          command:
            - vllm
            - serve
            - /model
            - --gpu-memory-utilization=0.45
          ports:
            - containerPort: 8000
          readinessProbe:
            httpGet:
              path: /health
              port: 8000
            periodSeconds: 1
            timeoutSeconds: 5
          resources:
            limits:
              nvidia.com/gpu: 1
              # While it sleeps, its weights wait in its RAM.
              memory: 48Gi
          volumeMounts:
            - name: model
              mountPath: /model
              readOnly: true
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: model
          persistentVolumeClaim:
            claimName: chat
        - name: shm
          emptyDir:
            medium: Memory
