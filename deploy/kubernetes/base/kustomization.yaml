apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml, scaling.yaml, store.yaml]
images:
  # Build the Dockerfile's `cpu` target, which serves only `fast`, push it, and name it here.
  - { name: gatrack, newName: gatrack, newTag: cpu }
