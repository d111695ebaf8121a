# The annotation is the only line that is here for warmpod. With several GPUs, the node needs
# driver 610 and cuda-checkpoint. docs/details/engines.md lists what warmpod turns off.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang-multi-gpu
spec:
  replicas: 2
  selector:
    matchLabels:
      app: sglang-multi-gpu
  template:
    metadata:
      labels:
        app: sglang-multi-gpu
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
            - --tensor-parallel-size=2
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
              nvidia.com/gpu: 2
              # A capture and a restore each pass the GPU memory in use through the container's RAM.
              memory: 192Gi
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
