{{- if .Values.gateway.enabled }}
{{- $values := .Values.gateway }}
{{- $component := list $ "gateway" }}
{{- $tlsSecret := required "set gateway.tlsSecret: off loopback, the gateway serves only TLS" $values.tlsSecret -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "phdfs.metadata" $component | nindent 2 }}
  annotations:
    {{- $values.service.annotations | default dict | toYaml | nindent 4 }}
spec:
  type: {{ $values.service.type }}
  selector:
    {{- include "phdfs.selector" $component | nindent 4 }}
  ports:
    - { name: s3, port: 9000 }
    {{- if $values.webhdfs }}
    - { name: webhdfs, port: 9871 }
    {{- end }}
---
{{ include "phdfs.disruptionBudget" $component }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "phdfs.metadata" $component | nindent 2 }}
spec:
  replicas: {{ int $values.replicas }}
  selector:
    matchLabels:
      {{- include "phdfs.selector" $component | nindent 6 }}
  template:
    metadata:
      {{- include "phdfs.podMetadata" (append $component (include "phdfs.clientConfig" $)) | nindent 6 }}
    spec:
      {{- include "phdfs.pod" $component | nindent 6 }}
      {{- include "phdfs.antiAffinity" (append $component false) | nindent 6 }}
      # The pause below, and a drain of 30 seconds at most.
      terminationGracePeriodSeconds: 45
      containers:
        - {{ include "phdfs.container" $component | indent 10 | trim }}
            - { name: https, mountPath: /etc/phdfs/https, readOnly: true }
          args:
            - gateway
            - --tls-certificate=/etc/phdfs/https/tls.crt
            - --tls-key=/etc/phdfs/https/tls.key
            - --s3-listen=[::]:9000
            {{- with $values.s3Domain }}
            - --s3-domain={{ . }}
            {{- end }}
            {{- if $values.webhdfs }}
            - --listen=[::]:9871
            {{- end }}
          ports:
            - { name: s3, containerPort: 9000 }
            {{- if $values.webhdfs }}
            - { name: webhdfs, containerPort: 9871 }
            {{- end }}
          # It listens once the cluster has answered it, and refuses every request that is not signed.
          startupProbe:
            tcpSocket: { port: s3 }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            tcpSocket: { port: s3 }
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            tcpSocket: { port: s3 }
            periodSeconds: 2
          # The Service goes on sending connections for a moment after a pod is told to stop.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
      {{- include "phdfs.volumes" (list $ "client" "client-gateway") | nindent 6 }}
        - name: https
          secret: { secretName: {{ quote $tlsSecret }}, defaultMode: 0440 }
{{- end }}
