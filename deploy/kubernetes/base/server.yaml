apiVersion: apps/v1
kind: Deployment
metadata:
  name: gatrack
spec:
  # No `replicas`: each apply would undo the autoscaler's choice.
  selector:
    matchLabels: { app: gatrack }
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      labels: { app: gatrack }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      # Otherwise the Service below sets GATRACK_PORT to a URL, which the server refuses.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # More than --drain-delay-s and --stop-grace-s together.
      terminationGracePeriodSeconds: 20
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app: gatrack }
      containers:
        - name: gatrack
          image: gatrack
          ports:
            - { name: grpc, containerPort: 50051 }
            - { name: metrics, containerPort: 9464 }
          env:
            - name: STORE_PASSWORD
              valueFrom:
                secretKeyRef: { name: gatrack, key: store-password }
            - name: GATRACK_STORE
              value: redis://:$(STORE_PASSWORD)@gatrack-store:6379/0
            - name: GATRACK_TOKENS
              valueFrom:
                secretKeyRef: { name: gatrack, key: tokens }
            # The server sees all of the node's cores, not its share of them.
            - name: GATRACK_THREADS
              valueFrom:
                resourceFieldRef: { resource: requests.cpu }
            # Time for every node and gateway to learn that the pod is going.
            - { name: GATRACK_DRAIN_DELAY_S, value: "5" }
            - { name: GATRACK_LOG_FORMAT, value: json }
          # No CPU limit: throttling would stall frames.
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { memory: 4Gi }
          # Five minutes, for a model that is downloaded first.
          startupProbe:
            grpc: { port: 50051 }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            grpc: { port: 50051, service: gatrack.v1.Tracker }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # Killing a frozen replica is what frees its streams to resume elsewhere.
          livenessProbe:
            grpc: { port: 50051 }
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 3
            terminationGracePeriodSeconds: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
            - { name: shared-memory, mountPath: /dev/shm }
            - { name: downloads, mountPath: /home/gatrack/.cache }
      volumes:
        - { name: tmp, emptyDir: {} }
        # Each worker passes its crops through up to 3.2 MB of this.
        - { name: shared-memory, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
        - { name: downloads, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: gatrack
spec:
  selector: { app: gatrack }
  ports:
    - { name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c }
