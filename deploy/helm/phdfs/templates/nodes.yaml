{{- range $role := list "namenode" "datanode" }}
{{- $values := get $.Values $role }}
{{- $component := list $ $role }}
{{- $name := printf "%s-%s" $.Release.Name $role }}
{{- $isNamenode := eq $role "namenode" }}
{{- $replicas := $isNamenode | ternary (len $.Values.namenode.ids) (int $.Values.datanode.replicas) }}
{{- $disks := $isNamenode | ternary 1 (int $.Values.datanode.disks) }}
{{- $port := $isNamenode | ternary 7700 7701 }}
{{- $protocol := $isNamenode | ternary "UDP" "TCP" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "phdfs.metadata" $component | nindent 2 }}
data:
  {{- range $index := until $replicas }}
  {{ $name }}-{{ add1 $index }}.toml: {{ include "phdfs.nodeConfig" (append $component (add1 $index)) | quote }}
  {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "phdfs.metadata" $component | nindent 2 }}
spec:
  clusterIP: None
  # A node is ready only once it has found the others by name.
  publishNotReadyAddresses: true
  selector:
    {{- include "phdfs.selector" $component | nindent 4 }}
  ports:
    - { name: phdfs, port: {{ $port }}, protocol: {{ $protocol }} }
    - { name: http, port: 7702 }
---
{{ include "phdfs.disruptionBudget" $component }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "phdfs.metadata" $component | nindent 2 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ $replicas }}
  ordinals: { start: 1 }
  # A new group of namenodes waits for all its members.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "phdfs.selector" $component | nindent 6 }}
  template:
    metadata:
      {{- /* Not the whole config: running nodes learn of a change of members from the cluster. */}}
      {{- $settings := list $values.settings ($isNamenode | ternary (min 3 $.Values.datanode.replicas) 0) }}
      {{- include "phdfs.podMetadata" (append $component (toJson $settings)) | nindent 6 }}
    spec:
      {{- include "phdfs.pod" $component | nindent 6 }}
      {{- include "phdfs.antiAffinity" (append $component $.Values.antiAffinity.required) | nindent 6 }}
      # A drain takes 30 seconds at most.
      terminationGracePeriodSeconds: 45
      containers:
        - {{ include "phdfs.container" $component | indent 10 | trim }}
            {{- range until $disks }}
            - { name: disk-{{ add1 . }}, mountPath: /var/lib/phdfs/disk-{{ add1 . }} }
            {{- end }}
          ports:
            - { name: phdfs, containerPort: {{ $port }}, protocol: {{ $protocol }} }
            - { name: http, containerPort: 7702 }
          {{- if $values.paused }}
          {{- include "phdfs.idle" $ | nindent 10 }}
          {{- else }}
          args: [{{ $role }}, --config, /etc/phdfs/config/$(POD_NAME).toml]
          # An hour, since a first start after an upgrade may convert the whole namespace.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 1800
          # Never /ready, which mostly fails for a cause on other nodes.
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # Until DNS has forgotten this node's old address, the next one must not be taken down.
          readinessProbe:
            httpGet: { path: /ready, port: http }
            initialDelaySeconds: {{ int $.Values.dnsCacheSeconds }}
            periodSeconds: 2
            timeoutSeconds: 2
          {{- end }}
      {{- include "phdfs.volumes" (append $component $role) | nindent 6 }}
  volumeClaimTemplates:
    {{- range until $disks }}
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: { name: disk-{{ add1 . }} }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.volume.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ $values.volume.size }} }
    {{- end }}
{{- end }}
