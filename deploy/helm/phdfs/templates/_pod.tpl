{{/*
Takes a pod's labels and annotations from (list $ COMPONENT CONFIG). Its pods are replaced when CONFIG
changes, since phdfs reads a config only at its start.
*/}}
{{- define "phdfs.podMetadata" -}}
{{- $component := index . 1 }}
{{- $annotations := dict "checksum/config" (last . | sha256sum) }}
{{- if has $component (list "namenode" "datanode") }}
  {{- $_ := set $annotations "prometheus.io/scrape" "true" }}
  {{- $_ := set $annotations "prometheus.io/port" "7702" }}
{{- end }}
{{- $own := (get (first .).Values $component).podAnnotations | default dict | deepCopy -}}
labels:
  {{- include "phdfs.selector" (slice . 0 2) | nindent 2 }}
annotations:
  {{- merge $own $annotations | toYaml | nindent 2 }}
{{- end }}

{{/* What every pod's spec has. */}}
{{- define "phdfs.pod" -}}
{{- $all := (first .).Values }}
{{- $values := get $all (last .) }}
{{- /* Otherwise each start would change the owner of every block. */}}
{{- $security := dict "fsGroupChangePolicy" "OnRootMismatch" "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  {{- mergeOverwrite $security ($all.podSecurityContext | default dict) | toYaml | nindent 2 }}
{{- with $all.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "serviceAccountName" }}
{{- with get $values $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{/* (list $ COMPONENT REQUIRED) */}}
{{- define "phdfs.antiAffinity" -}}
{{- $selector := dict "matchLabels" (include "phdfs.selector" (slice . 0 2) | fromYaml) }}
{{- $term := dict "labelSelector" $selector "topologyKey" (first .).Values.antiAffinity.topologyKey -}}
affinity:
  podAntiAffinity:
    {{- if last . }}
    requiredDuringSchedulingIgnoredDuringExecution:
      {{- list $term | toYaml | nindent 6 }}
    {{- else }}
    preferredDuringSchedulingIgnoredDuringExecution:
      {{- list (dict "weight" 100 "podAffinityTerm" $term) | toYaml | nindent 6 }}
    {{- end }}
{{- end }}

{{/* What every container has. It ends within `volumeMounts`, so that more can follow. */}}
{{- define "phdfs.container" -}}
{{- $root := first . }}
{{- $values := get $root.Values (last .) -}}
name: {{ last . }}
image: {{ $values.image | default (include "phdfs.image" $root) | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
resources:
  {{- $values.resources | default dict | toYaml | nindent 2 }}
env:
  - { name: HOME, value: /tmp }
  {{- /* PyTorch asks for the user's name, which an image's /etc/passwd may lack. */}}
  - { name: USER, value: phdfs }
  - { name: PHDFS_LOG_FORMAT, value: {{ $root.Values.logFormat }} }
  {{- if has (last .) (list "namenode" "datanode") }}
  - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
  {{- else }}
  - { name: PHDFS_CONFIG, value: /etc/phdfs/config/client.toml }
  {{- end }}
  {{- if eq (last .) "training" }}
  {{- include "phdfs.torchrunEnv" $root | nindent 2 }}
  {{- end }}
  {{- with $values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
volumeMounts:
  - { name: config, mountPath: /etc/phdfs/config, readOnly: true }
  - { name: tls, mountPath: /etc/phdfs/tls, readOnly: true }
  - { name: tmp, mountPath: /tmp }
{{- end }}

{{/* torchrun takes each of its options from a variable that starts with PET_. */}}
{{- define "phdfs.torchrunEnv" -}}
{{- $job := printf "%s-%s" .Release.Name .Values.training.name -}}
- { name: PET_NNODES, value: "{{ int .Values.training.pods }}" }
- { name: PET_MASTER_ADDR, value: {{ printf "%s-0.%s" $job $job | quote }} }
- name: PET_NODE_RANK
  valueFrom:
    fieldRef:
      fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
{{- end }}

{{/* (list $ CONFIG_MAP SECRET), both without the release's name. More volumes can follow. */}}
{{- define "phdfs.volumes" -}}
{{- $release := (first .).Release.Name -}}
volumes:
  - name: config
    configMap: { name: {{ printf "%s-%s" $release (index . 1) | quote }} }
  - name: tls
    secret: { secretName: {{ printf "%s-%s" $release (last .) | quote }}, defaultMode: 0440 }
  - name: tmp
    emptyDir: {}
{{- end }}

{{- define "phdfs.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "phdfs.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "phdfs.selector" . | nindent 6 }}
{{- end }}

{{/* The command of a container that waits for `kubectl exec`. Process 1 gets only signals that it traps. */}}
{{- define "phdfs.idle" -}}
command: [sh, -c, "trap 'exit 0' TERM; sleep infinity & wait"]
{{- end }}
