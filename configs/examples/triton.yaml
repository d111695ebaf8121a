# GPU metrics keep the driver's device files open, which would stop the capture.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: triton
spec:
  replicas: 2
  selector:
    matchLabels:
      app: triton
  template:
    metadata:
      labels:
        app: triton
      annotations:
        warmpod.io/snapshot: auto
        # Triton is not Python, so its random generators and variables are those of the captured pod.
        warmpod.io/accept: random-state
    spec:
      containers:
        - name: server
          image: nvcr.io/nvidia/tritonserver:25.08-py3
          command:
            - tritonserver
            - --model-repository=/model
            - --allow-gpu-metrics=false
          ports:
            - containerPort: 8000
          readinessProbe:
            httpGet:
              path: /v2/health/ready
              port: 8000
            periodSeconds: 1
            timeoutSeconds: 5
          resources:
            limits:
              nvidia.com/gpu: 1
              # A capture and a restore each pass the GPU memory in use through the container's RAM.
              memory: 64Gi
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
