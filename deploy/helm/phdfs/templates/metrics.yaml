{{- $metrics := .Values.metrics }}
{{- $metadata := include "phdfs.metadata" (list $ "metrics") | fromYaml }}
{{- $_ := mergeOverwrite $metadata.labels ($metrics.labels | default dict) }}
{{- if $metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: phdfs
      app.kubernetes.io/instance: {{ quote .Release.Name }}
    matchExpressions:
      - { key: app.kubernetes.io/component, operator: In, values: [namenode, datanode] }
  podMetricsEndpoints:
    - port: http
      relabelings:
        # The job that the alerts name, and an instance that outlasts the pod's address.
        - { action: replace, targetLabel: job, replacement: phdfs }
        - { action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name] }
{{- end }}
{{- with $metrics.rules }}
{{- $groups := (fromYaml .).groups | required "metrics.rules takes a file's contents: use --set-file metrics.rules=deploy/alerts.yml" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
