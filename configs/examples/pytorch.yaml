# A server of your own. The hooks are optional: they put lazy set-up in the snapshot, and leave
# PyTorch's cached blocks out of it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pytorch
spec:
  replicas: 2
  selector:
    matchLabels:
      app: pytorch
  template:
    metadata:
      labels:
        app: pytorch
      annotations:
        warmpod.io/snapshot: auto
        warmpod.io/warmup: 'POST http://:8000/predict {"text": "Hi"}'
        warmpod.io/before-capture: python torch.cuda:empty_cache
    spec:
      containers:
        - name: server
          image: registry.example/torch-server:1.0
          command:
            - python3
            - /app/server.py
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
              memory: 96Gi
          volumeMounts:
            - name: model
              mountPath: /model
              readOnly: true
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: model
          persistentVolumeClaim:
            claimName: model
        - name: shm
          emptyDir:
            medium: Memory
