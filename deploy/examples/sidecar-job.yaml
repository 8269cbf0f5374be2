# A worker in the trainer's pod and on its GPU, so that batches never leave that GPU. Needs Kubernetes 1.34 and NVIDIA's
# DRA driver. For a release called feedline, in its namespace. If that has TLS, remove each "#tls ".
#
# Every trainer of the release may use this worker, and trainers prefer GPU workers to all CPU ones. So do not add it to a
# release whose CPU pool feeds others.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sidecar
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      # The Service feedline would otherwise set FEEDLINE_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      # One claim for each pod, which both containers name.
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: one-gpu}
      initContainers:
        - name: worker
          # Makes it a sidecar: it starts before the trainer, starts again if it dies, and stops after the trainer.
          restartPolicy: Always
          image: registry.example.com/feedline:cuda
          args:
            - worker
            - --host=$(POD_IP)
            - --port=8401
            - --metrics-port=8402
            - --tcp-port=8403
            - --device=gpu
            # The rest is the trainer's.
            - --gpu-memory=2GiB
            - --socket-dir=/run/feedline
            # The same files under the same names as on the release's other workers.
            - --data-root=/data
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # Without a scheme, which is https if there is a FEEDLINE_CA_CERT.
            - {name: FEEDLINE_CONTROL, value: "feedline:8400"}
            - name: FEEDLINE_TOKEN
              valueFrom:
                secretKeyRef: {name: feedline-tokens, key: token}
            - name: FEEDLINE_READ_TOKEN
              valueFrom:
                secretKeyRef: {name: feedline-tokens, key: read-token}
            #tls - {name: FEEDLINE_CA_CERT, value: /etc/feedline/tls/ca.crt}
            #tls - {name: FEEDLINE_TLS_CERT, value: /etc/feedline/tls/tls.crt}
            #tls - {name: FEEDLINE_TLS_KEY, value: /etc/feedline/tls/tls.key}
          ports:
            - {name: grpc, containerPort: 8401}
            - {name: metrics, containerPort: 8402}
            - {name: tcp, containerPort: 8403}
          # Holds the trainer back until this worker has joined, or its loader would begin on another.
          startupProbe:
            httpGet:
              path: /readyz
              port: metrics
              #tls scheme: HTTPS
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
              #tls scheme: HTTPS
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            limits: {cpu: 4, memory: 8Gi}
            claims: [{name: gpu}]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sockets, mountPath: /run/feedline}
            - {name: data, mountPath: /data, readOnly: true}
            - {name: worker-tmp, mountPath: /tmp}
            - {name: cache, mountPath: /var/cache/feedline}
            #tls - {name: tls, mountPath: /etc/feedline/tls, readOnly: true}
      containers:
        # Stands in for yours: it takes batches on the GPU, and sleeps for a step after each. Your image needs Feedline's
        # extra cuda12 or cuda13, and your loader device="cuda".
        - name: trainer
          image: registry.example.com/feedline:cuda
          args: [bench, train, --framework=cupy, --step-ms=90, --seconds=5]
          env:
            - {name: FEEDLINE_CONTROL, value: "feedline:8400"}
            - name: FEEDLINE_TOKEN
              valueFrom:
                secretKeyRef: {name: feedline-tokens, key: read-token}
            #tls - {name: FEEDLINE_CA_CERT, value: /etc/feedline/ca/ca.crt}
          resources:
            limits: {cpu: 2, memory: 4Gi}
            claims: [{name: gpu}]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sockets, mountPath: /run/feedline}
            - {name: trainer-tmp, mountPath: /tmp}
            - {name: cache, mountPath: /var/cache/feedline}
            #tls - {name: ca, mountPath: /etc/feedline/ca, readOnly: true}
      volumes:
        - {name: sockets, emptyDir: {}}
        - {name: data, persistentVolumeClaim: {claimName: training-data, readOnly: true}}
        - {name: worker-tmp, emptyDir: {}}
        - {name: trainer-tmp, emptyDir: {}}
        - {name: cache, emptyDir: {}}
        #tls - {name: tls, secret: {secretName: feedline-tls}}
        #tls - {name: ca, secret: {secretName: feedline-tls, items: [{key: ca.crt, path: ca.crt}]}}
