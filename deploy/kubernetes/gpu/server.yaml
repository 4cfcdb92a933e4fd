apiVersion: apps/v1
kind: Deployment
metadata:
  name: gatrack
spec:
  # An extra pod would wait for a spare GPU.
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: gatrack
          # Repeated so that this folder's `images` applies, whatever the base has named.
          image: gatrack
          # Frames are decoded on the CPU, by a worker for every two of these cores. A large card
          # needs more: 16 cores and 16Gi for an H100.
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { memory: 8Gi, nvidia.com/gpu: 1 }
