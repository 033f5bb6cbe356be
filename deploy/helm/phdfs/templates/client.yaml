apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "phdfs.metadata" (list $ "client") | nindent 2 }}
data:
  client.toml: {{ include "phdfs.clientConfig" $ | quote }}
