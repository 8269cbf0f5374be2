{{- /* Refuses values that are missing or contradict each other, in clearer words than a schema has. It makes no object. */}}
{{- $control := .Values.control }}
{{- $worker := .Values.worker }}
{{- $hasPool := or $worker.replicas $worker.autoscaling.enabled }}

{{- if not .Values.image }}
  {{- fail "image is required, since Feedline has no published one. Build deploy/Dockerfile, push it, and pass --set image=REFERENCE." }}
{{- end }}

{{- if and (gt (int $control.replicas) 1) (not $control.postgresql.existingSecret) }}
  {{- fail (printf "control.replicas is %d, and SQLite serves only one. Set control.postgresql.existingSecret, or keep one replica." (int $control.replicas)) }}
{{- end }}
{{- if and $control.postgresql.existingSecret $control.storage.existingClaim }}
  {{- fail "control.storage.existingClaim is for SQLite, and control.postgresql.existingSecret chooses PostgreSQL. Remove one." }}
{{- end }}
{{- if and .Values.tls.mutual (not .Values.tls.existingSecret) }}
  {{- fail "tls.mutual needs a certificate. Set tls.existingSecret too." }}
{{- end }}

{{- if and $hasPool (not .Values.data) }}
  {{- fail "data is empty, and workers need a data root. Add {path: /data, volume: {persistentVolumeClaim: {claimName: NAME}}} or {url: s3://BUCKET/PREFIX}." }}
{{- end }}
{{- $taken := list "/tmp" "/var/cache/feedline" "/etc/feedline/tls" }}
{{- range $worker.volumeMounts }}
  {{- $taken = append $taken (clean .mountPath) }}
{{- end }}
{{- $paths := list }}
{{- range $place, $root := .Values.data }}
  {{- $given := pick $root "url" "path" "volume" "subPath" | keys | sortAlpha | join " " }}
  {{- if not (has $given (list "url" "path volume" "path subPath volume")) }}
    {{- fail (printf "data[%d] must have either a url alone, or a path and a volume." $place) }}
  {{- end }}
  {{- with $root.path }}
    {{- $path := clean . }}
    {{- if has $path $paths }}
      {{- fail (printf "data has the path %s twice. Give each volume its own." $path) }}
    {{- end }}
    {{- $paths = append $paths $path }}
    {{- range $taken }}
      {{- if hasPrefix (print (trimSuffix "/" $path) "/") (print . "/") }}
        {{- fail (printf "data[%d].path is %s, which would let pipelines read the worker's own %s. Choose another, such as /data." $place $path .) }}
      {{- end }}
    {{- end }}
    {{- $kind := keys $root.volume | first }}
    {{- if not (has $kind (list "persistentVolumeClaim" "csi" "configMap" "image")) }}
      {{- fail (printf "data[%d].volume is of the kind %s, and must be a persistentVolumeClaim, csi, configMap or image. Pod Security \"restricted\" allows hostPath and nfs only behind a claim." $place $kind) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- range $worker.args }}
  {{- $flag := splitList "=" . | first }}
  {{- $setBy := dict "--device" "worker.device" "--drain-seconds" "worker.drainSeconds" "--data-root" "data" }}
  {{- if hasKey $setBy $flag }}
    {{- fail (printf "worker.args has %s. Use the value %s for that." $flag (get $setBy $flag)) }}
  {{- else if has $flag (list "--host" "--port" "--tcp-port" "--metrics-port" "--control") }}
    {{- fail (printf "worker.args has %s, which the chart sets to match its probes and policies. Remove it." $flag) }}
  {{- end }}
{{- end }}
{{- if and $worker.gpu.claimTemplate (ne $worker.device "gpu") }}
  {{- fail "worker.gpu.claimTemplate is set, and worker.device is cpu. Set it to gpu." }}
{{- end }}
{{- with $worker.autoscaling }}
  {{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) }}
    {{- fail (printf "worker.autoscaling.minReplicas is %d, above maxReplicas, which is %d." (int .minReplicas) (int .maxReplicas)) }}
  {{- end }}
{{- end }}

{{- range $name := include "feedline.pipelineNames" . | fromJsonArray }}
  {{- $given := list }}
  {{- range $key, $value := get $.Values.pipelines $name }}
    {{- if and $value (ne $key "refresh") }}{{ $given = append $given $key }}{{ end }}
  {{- end }}
  {{- if not (has (join " " $given) (list "json" "python" "function python")) }}
    {{- fail (printf "pipelines.%s must have either json alone, or python and perhaps its function." $name) }}
  {{- end }}
  {{- if not $hasPool }}
    {{- fail (printf "pipelines.%s needs a worker to list its data set, and worker.replicas is 0. Keep one, or have trainers register it." $name) }}
  {{- end }}
{{- end }}

{{- if and .Values.monitoring.serviceMonitor .Values.networkPolicy.enabled (not .Values.networkPolicy.prometheus) }}
  {{- fail "monitoring.serviceMonitor is on, and networkPolicy.prometheus lets nobody scrape. Add your Prometheus to it." }}
{{- end }}
