{{- /* What values.schema.json cannot say, or not clearly. */}}
{{- if not (regexMatch "^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$" .Release.Name) }}
  {{- fail "the release's name starts the pods' host names, so it must start with a letter, and have no dot and at most 40 characters" }}
{{- end }}
{{- if not (has (len .Values.namenode.ids) (list 1 3 5)) }}
  {{- fail (printf "namenode.ids must list 1, 3 or 5 namenodes, not %d" (len .Values.namenode.ids)) }}
{{- end }}
