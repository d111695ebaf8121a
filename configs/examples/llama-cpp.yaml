# Leave GGML_CUDA_ENABLE_UNIFIED_MEMORY unset: the driver cannot save managed memory.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llama-cpp
spec:
  replicas: 2
  selector:
    matchLabels:
      app: llama-cpp
  template:
    metadata:
      labels:
        app: llama-cpp
      annotations:
        warmpod.io/snapshot: auto
    spec:
      containers:
        - name: server
          image: ghcr.io/ggml-org/llama.cpp:server-cuda
          command:
            - /app/llama-server
            - --model
            - /model/model.gguf
            - --n-gpu-layers
            - "999"
            - --host
            - 0.0.0.0
            - --port
            - "8000"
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
              # A capture and a restore each pass the GPU memory in use through the container's RAM.
              memory: 48Gi
          volumeMounts:
            - name: model
              mountPath: /model
              readOnly: true
      volumes:
        - name: model
          persistentVolumeClaim:
            claimName: model
