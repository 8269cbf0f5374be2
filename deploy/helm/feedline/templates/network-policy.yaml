{{- /* Only what comes in, since where data and databases are is not known here. An empty `from` would admit everyone. */}}
{{- with .Values.networkPolicy }}
{{- if .enabled -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "feedline.metadata" (list $ "control" "-control") }}
spec:
  podSelector:
    matchLabels:
      {{- include "feedline.selector" (list $ "control") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8400}]
      from:
        - podSelector:
            matchLabels:
              {{- include "feedline.releaseSelector" $ | nindent 14 }}
        {{- with concat (.trainers | default list) (.prometheus | default list) }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
{{ include "feedline.metadata" (list $ "worker" "-worker") }}
spec:
  podSelector:
    matchLabels:
      {{- include "feedline.selector" (list $ "worker") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8401}, {port: 8403}]
      from:
        # The control plane, for previews, and commands that are run in the release's pods.
        - podSelector:
            matchLabels:
              {{- include "feedline.releaseSelector" $ | nindent 14 }}
        {{- with .trainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    {{- with .prometheus }}
    - ports: [{port: 8402}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
{{- end }}
{{- end }}
