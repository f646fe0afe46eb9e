# Three pods with one GPU each train one run. Kubeflow sets TF_CONFIG in each.
#
# Push the image built from gacli's Dockerfile, put its name below, create the volume claim
# `gacli-outputs`, and run `kubectl apply -f examples/tfjob.yaml`.
#
# When a pod is lost, the others exit, Kubernetes starts them all again, and resume=auto continues
# from the chief's checkpoint. Only the chief needs the volume.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: gacli
spec:
  runPolicy:
    backoffLimit: 10
  tfReplicaSpecs:
    Chief:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          terminationGracePeriodSeconds: 120  # time to checkpoint after SIGTERM
          securityContext:
            fsGroup: 1000  # lets the image's user write the volume
          containers:
            - name: tensorflow  # Kubeflow looks for this name
              image: &image gacli:latest
              args: &args
                - train
                - strategy=multi_worker
                - model=cnn
                - global_batch_size=384
                - epochs=20
                - resume=auto
                - run_dir=/outputs/gacli
              resources: &resources
                limits:
                  nvidia.com/gpu: 1
              volumeMounts:
                - {name: outputs, mountPath: /outputs}
                - &mount-memory {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: outputs
              persistentVolumeClaim: {claimName: gacli-outputs}
            - &memory  # NCCL needs more than a pod's default 64 MB
              name: shared-memory
              emptyDir: {medium: Memory}
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template:
        spec:
          terminationGracePeriodSeconds: 120
          containers:
            - name: tensorflow
              image: *image
              args: *args
              resources: *resources
              volumeMounts: [*mount-memory]
          volumes: [*memory]
