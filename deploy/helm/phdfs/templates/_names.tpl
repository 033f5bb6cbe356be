{{/* Most templates take (list $ COMPONENT). A component's objects are named RELEASE-COMPONENT. */}}

{{- define "phdfs.selector" -}}
app.kubernetes.io/name: phdfs
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* A third item is the name, if that is not the component's. */}}
{{- define "phdfs.metadata" -}}
{{- $root := first . -}}
name: {{ printf "%s-%s" $root.Release.Name (last .) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "phdfs.selector" (slice . 0 2) | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* (list $ ROLE NUMBER): where a node is reached, whatever its pod's address is. */}}
{{- define "phdfs.address" -}}
{{- $root := first . }}
{{- $role := index . 1 }}
{{- $set := printf "%s-%s" $root.Release.Name $role }}
{{- $port := eq $role "namenode" | ternary 7700 7701 }}
{{- printf "%s-%d.%s.%s.svc.%s:%d" $set (last .) $set $root.Release.Namespace $root.Values.clusterDomain $port }}
{{- end }}

{{- define "phdfs.image" -}}
{{- $repository := required "set image.repository to where you have pushed the image" .Values.image.repository }}
{{- printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) }}
{{- end }}
