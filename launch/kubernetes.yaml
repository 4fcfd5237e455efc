# Two pods of eight GPUs each. Set the image, the volume claim and the script, then: kubectl apply -f kubernetes.yaml
# The script resumes with sw.load(..., missing_ok=True), and saves and ends when world().should_stop().
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None  # gives each pod a host name
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2  # with `parallelism` and `--nnodes`, the number of nodes
  parallelism: 2
  backoffLimit: 6
  # When one pod is pre-empted, all save and exit with 143, and all are replaced.
  podReplacementPolicy: Failed  # not while the old pod is still saving
  podFailurePolicy:  # a pre-emption does not count towards backoffLimit
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      - action: Ignore
        onExitCodes: {containerName: train, operator: In, values: [143]}
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 300  # for the save that world().should_stop() asks for
      containers:
        - name: train
          image: your-training-image
          command: [shardwright, launch]
          args:
            - --nnodes=2
            - --node-rank=$(NODE_RANK)
            - --rdzv-endpoint=train-0.train:29500
            - train.py
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: runs, mountPath: /runs}  # checkpoints need a folder that all pods see
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory}
        - name: runs
          persistentVolumeClaim: {claimName: runs}
