{{- /*
Plain Jobs and not hooks: Helm always waits for a hook, and would fail a release whose image or listing outlasts its timeout.
A Job cannot be changed, so each revision has its own. `helm template` always says revision 1, hence the values in the digest.
*/}}
{{- $digest := list .Release.Revision .Chart.Version .Values | toJson }}
{{- $placement := pick .Values.control "podSecurityContext" "priorityClassName" "nodeSelector" "tolerations" }}
{{- $none := dict }}
{{- range $name := include "feedline.pipelineNames" . | fromJsonArray }}
{{- $pipeline := get $.Values.pipelines $name }}
{{- $stem := print (include "feedline.name" $) "-register-" (regexReplaceAll "[^a-z0-9]+" (lower $name) "-") }}
{{- $job := print ($stem | trunc 54 | trimSuffix "-") "-" (print $digest $name | sha256sum | trunc 8) }}
{{- $file := ternary "pipeline.json" "pipeline.py" (empty $pipeline.python) }}
{{- /* Python may import the packages that workers run. */}}
{{- $image := ternary "" $.Values.worker.image (empty $pipeline.python) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $job }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "feedline.labels" (list $ "register") | nindent 4 }}
data:
  {{ $file }}: {{ $pipeline.python | default (ternary $pipeline.json (toJson $pipeline.json) (kindIs "string" $pipeline.json)) | toJson }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $job }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "feedline.labels" (list $ "register") | nindent 4 }}
spec:
  # During an upgrade, a try may meet an old worker that lacks a new data root.
  backoffLimit: 4
  template:
    metadata:
      labels:
        {{- include "feedline.selector" (list $ "register") | nindent 8 }}
    spec:
      {{- include "feedline.pod" (list $ $placement) | nindent 6 }}
      # Keeps the log of a failed try.
      restartPolicy: Never
      initContainers:
        - name: wait
          {{- include "feedline.container" (list $ $image) | nindent 10 }}
          command:
            - python
            - -uc
            - |
              import time
              import feedline

              while True:
                  try:
                      if feedline.connect().workers():
                          break
                      print("no worker has joined yet")
                  except feedline.UnavailableError as error:
                      print(error)
                  time.sleep(2)
          env:
            {{- include "feedline.callerEnv" $ | nindent 12 }}
          {{- include "feedline.passOn" (list $.Values.control "resources") | trim | nindent 10 }}
          volumeMounts:
            {{- include "feedline.mounts" (list $ $none) | nindent 12 }}
      containers:
        - name: register
          {{- include "feedline.container" (list $ $image) | nindent 10 }}
          args:
            - register
            - {{ quote $name }}
            - "/etc/feedline/pipeline/{{ $file }}{{ if $pipeline.python }}:{{ $pipeline.function | default $name }}{{ end }}"
            {{- if and (kindIs "bool" $pipeline.refresh) (not $pipeline.refresh) }}
            - --no-refresh
            {{- end }}
          env:
            {{- include "feedline.callerEnv" $ | nindent 12 }}
          {{- include "feedline.passOn" (list $.Values.control "resources") | trim | nindent 10 }}
          volumeMounts:
            {{- include "feedline.mounts" (list $ $none) | nindent 12 }}
            - {name: pipeline, mountPath: /etc/feedline/pipeline, readOnly: true}
      volumes:
        {{- include "feedline.volumes" (list $ $none) | nindent 8 }}
        - {name: pipeline, configMap: {name: {{ $job }}}}
{{- end }}
