# For KubeRay 1.5 or later.
# Workers run in vLLM's ROCm image with Ray and git added, so the build is `current`. Make the image and the token:
#   FROM vllm/vllm-openai-rocm:v0.36.0
#   RUN pip install 'ray[default]==2.61.0' && apt-get update && apt-get install -y git wget
#   kubectl create secret generic vrepro-token --from-literal=token="$(openssl rand -hex 32)"
# Then: kubectl port-forward service/vrepro-head-svc 8265, and --address http://127.0.0.1:8265
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: vrepro}
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    rayStartParams: {dashboard-host: 0.0.0.0, num-cpus: "0", disable-usage-stats: "true"}
    template:
      spec:
        containers:
          - name: head
            image: vllm-rocm-with-ray:0.36.0
            env: &token
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: vrepro-token, key: token}}}
            resources: {limits: {cpu: "4", memory: 16Gi}}
  workerGroupSpecs:
    - groupName: mi355x
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {num-gpus: "8"}
      labels: {ray.io/accelerator-type: AMD-Instinct-MI355X-OAM}
      template:
        spec:
          containers:
            - name: worker
              image: vllm-rocm-with-ray:0.36.0
              env: *token
              securityContext: {capabilities: {add: [SYS_PTRACE]}}  # for the stacks of a stalled server
              resources: {limits: {amd.com/gpu: "8", cpu: "96", memory: 1000Gi}}
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
                - {name: cache, mountPath: /root/.cache}  # models, builds and JIT caches
          volumes:
            - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 64Gi}}
            - {name: cache, hostPath: {path: /var/cache/vrepro, type: DirectoryOrCreate}}
