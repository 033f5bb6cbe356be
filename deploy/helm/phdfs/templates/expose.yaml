{{- if .Values.namenode.expose }}
{{- /* One for each, since a client must be able to choose the leader. */}}
{{- range $index, $_ := .Values.namenode.ids }}
{{- $pod := printf "namenode-%d" (add1 $index) }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "phdfs.metadata" (list $ "namenode" $pod) | nindent 2 }}
  annotations:
    {{- $.Values.namenode.exposeAnnotations | default dict | toYaml | nindent 4 }}
spec:
  type: {{ $.Values.namenode.expose }}
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: {{ $.Release.Name }}-{{ $pod }}
  ports:
    - { name: phdfs, port: 7700, protocol: UDP }
{{- end }}
{{- end }}
