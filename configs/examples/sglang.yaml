# The annotation is the only line that is here for warmpod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang
spec:
  replicas: 2
  selector:
    matchLabels:
      app: sglang
  template:
    metadata:
      labels:
        app: sglang
      annotations:
        warmpod.io/snapshot: auto
    spec:
      containers:
        - name: server
          image: lmsysorg/sglang:v1.0.1
          command:
            - python3
            - -m
            - sglang.launch_server
            - --model-path=/model
            - --host=0.0.0.0
            - --port=8000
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
