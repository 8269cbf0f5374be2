{{- $worker := .Values.worker }}
{{- if or $worker.replicas $worker.autoscaling.enabled }}
{{- $selector := include "feedline.selector" (list . "worker") }}
{{- $onGpu := eq $worker.device "gpu" }}
{{- $resources := deepCopy ($worker.resources | default dict) }}
{{- if $worker.gpu.claimTemplate }}
  {{- $resources = merge $resources (dict "claims" (list (dict "name" "gpu"))) }}
{{- else if $onGpu }}
  {{- $resources = merge $resources (dict "limits" (dict $worker.gpu.resource 1)) }}
{{- end }}
{{- /* Roots on one volume share it, since the kubelet may never start a pod that names a claim twice. */}}
{{- $volumes := dict }}
{{- $mounts := list }}
{{- range $root := .Values.data }}
  {{- with deepCopy (.volume | default dict) }}
    {{- /* Many disks attach to several nodes only for reading. */}}
    {{- with .persistentVolumeClaim }}{{ $_ := set . "readOnly" true }}{{ end }}
    {{- $name := print "data-" (toJson . | sha256sum | trunc 8) }}
    {{- $_ := set $volumes $name (set . "name" $name) }}
    {{- $mounts = append $mounts (merge (dict "name" $name "mountPath" $root.path "readOnly" true) (pick $root "subPath")) }}
  {{- end }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
{{ include "feedline.metadata" (list . "worker" "-worker") }}
spec:
  {{- if not $worker.autoscaling.enabled }}
  replicas: {{ int $worker.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    # A new GPU worker may find no GPU until an old one has gone.
    rollingUpdate: {maxSurge: 25%, maxUnavailable: {{ ternary 1 0 $onGpu }}}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (fromYaml $selector) ($worker.podLabels | default dict) | toYaml | nindent 8 }}
      {{- with $worker.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "feedline.pod" (list . $worker) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $worker.drainSeconds 10 }}
      {{- with $worker.gpu.claimTemplate }}
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: {{ quote . }}}
      {{- end }}
      containers:
        - name: worker
          {{- include "feedline.container" (list . $worker.image) | nindent 10 }}
          args:
            - worker
            # A worker advertises the address that it listens on, of either family.
            - --host=$(POD_IP)
            - --port=8401
            - --metrics-port=8402
            - --tcp-port=8403
            - --device={{ $worker.device }}
            - --drain-seconds={{ int $worker.drainSeconds }}
            {{- if $worker.allowCode }}
            - --allow-code
            {{- end }}
            {{- range .Values.data }}
            - {{ print "--data-root=" (.url | default .path) | quote }}
            {{- end }}
            {{- range $worker.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- include "feedline.daemonEnv" (list . $worker) | nindent 12 }}
          {{- with $worker.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: 8401}
            - {name: metrics, containerPort: 8402}
            - {name: tcp, containerPort: 8403}
          {{- include "feedline.probes" (list . "metrics") | nindent 10 }}
          resources:
            {{- toYaml $resources | nindent 12 }}
          volumeMounts:
            {{- include "feedline.mounts" (list . $worker) | nindent 12 }}
            {{- with $mounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "feedline.volumes" (list . $worker) | nindent 8 }}
        {{- range $volumes }}
        {{- list . | toYaml | nindent 8 }}
        {{- end }}
---
# For Prometheus to find the workers. Trainers get their addresses from the control plane.
apiVersion: v1
kind: Service
{{ include "feedline.metadata" (list . "worker" "-worker") }}
spec:
  clusterIP: None
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: metrics, port: 8402, targetPort: metrics, appProtocol: {{ include "feedline.scheme" . }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "feedline.metadata" (list . "worker" "-worker") }}
spec:
  maxUnavailable: {{ toJson $worker.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
{{- end }}
