{{/*
Takes a dict of `own`, the keys that the chart sets, and `settings`, the user's, from the value `name`.
toToml does all the quoting.
*/}}
{{- define "phdfs.toml" -}}
{{- $config := deepCopy .own }}
{{- range $key, $value := .settings }}
  {{- if hasKey $.own $key }}
    {{- fail (printf "%s.settings cannot have %s, which the chart sets" $.name $key) }}
  {{- end }}
  {{- /* Helm reads every number of a values file as a float. */}}
  {{- $_ := set $config $key (kindIs "float64" $value | ternary (int64 $value) $value) }}
{{- end }}
{{- toToml $config }}
{{- end }}

{{/* Every namenode's address, with spaces between them. */}}
{{- define "phdfs.namenodes" -}}
{{- range $index, $_ := .Values.namenode.ids }}
  {{- if $index }} {{ end }}
  {{- include "phdfs.address" (list $ "namenode" (add1 $index)) }}
{{- end }}
{{- end }}

{{/* (list $ ROLE NUMBER): a node's config.toml. */}}
{{- define "phdfs.nodeConfig" -}}
{{- $root := first . }}
{{- $role := index . 1 }}
{{- $number := last . }}
{{- $values := get $root.Values $role }}
{{- $settings := deepCopy ($values.settings | default dict) }}
{{- $file := printf "/etc/phdfs/tls/%s-%d" $role $number }}
{{- $tls := dict "authority" "/etc/phdfs/tls/ca.pem" "certificate" (print $file ".pem") "key" (print $file "-key.pem") }}
{{- $own := dict "tls" $tls "http_listen" "[::]:7702" }}
{{- if eq $role "namenode" }}
  {{- $members := list }}
  {{- range $index, $address := include "phdfs.namenodes" $root | splitList " " }}
    {{- $members = append $members (dict "id" (index $values.ids $index | int) "address" $address) }}
  {{- end }}
  {{- $_ := set $own "members" $members }}
  {{- $_ := set $own "id" (index $members (sub $number 1)).id }}
  {{- $_ := set $own "listen" "[::]:7700" }}
  {{- $_ := set $own "data_dir" "/var/lib/phdfs/disk-1/data" }}
  {{- if not (hasKey $settings "default_replication") }}
    {{- $_ := set $settings "default_replication" (min 3 $root.Values.datanode.replicas) }}
  {{- end }}
{{- else }}
  {{- $disks := list }}
  {{- range until (int $values.disks) }}
    {{- $disks = append $disks (printf "/var/lib/phdfs/disk-%d/data" (add1 .)) }}
  {{- end }}
  {{- $_ := set $own "disks" $disks }}
  {{- /* No pod starts without its volumes, so the list of disks may lie on one of them. */}}
  {{- $_ := set $own "state_dir" "/var/lib/phdfs/disk-1/state" }}
  {{- $_ := set $own "namenodes" (include "phdfs.namenodes" $root | splitList " ") }}
  {{- $_ := set $own "listen" "[::]:7701" }}
  {{- $_ := set $own "advertise" (include "phdfs.address" .) }}
  {{- with $values.racks }}
    {{- if lt (len .) $number }}
      {{- fail (printf "datanode.racks must name a rack for each datanode, and has none for number %d" $number) }}
    {{- end }}
    {{- $_ := set $own "rack" (index . (sub $number 1)) }}
  {{- end }}
{{- end }}
{{- include "phdfs.toml" (dict "name" $role "own" $own "settings" $settings) }}
{{- end }}

{{- define "phdfs.clientConfig" -}}
{{- $tls := dict "authority" "/etc/phdfs/tls/ca.pem" "certificate" "/etc/phdfs/tls/certificate.pem" "key" "/etc/phdfs/tls/key.pem" }}
{{- $own := dict "tls" $tls "namenodes" (include "phdfs.namenodes" . | splitList " ") }}
{{- include "phdfs.toml" (dict "name" "client" "own" $own "settings" .Values.client.settings) }}
{{- end }}
