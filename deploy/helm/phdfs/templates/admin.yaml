{{- if .Values.admin.enabled }}
{{- $component := list $ "admin" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "phdfs.metadata" $component | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "phdfs.selector" $component | nindent 6 }}
  template:
    metadata:
      {{- /* Each command reads the config anew. */}}
      {{- include "phdfs.podMetadata" (append $component "") | nindent 6 }}
    spec:
      {{- include "phdfs.pod" $component | nindent 6 }}
      containers:
        - {{ include "phdfs.container" $component | indent 10 | trim }}
          workingDir: /tmp
          {{- include "phdfs.idle" $ | nindent 10 }}
      {{- include "phdfs.volumes" (list $ "client" "client-admin") | nindent 6 }}
{{- end }}
