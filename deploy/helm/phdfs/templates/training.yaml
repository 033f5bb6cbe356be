{{- if .Values.training.name }}
{{- $values := .Values.training }}
{{- $component := list $ "training" }}
{{- $job := printf "%s-%s" .Release.Name $values.name }}
{{- $client := required "set training.client to a name in the clients/ of `phdfs init`'s directory" $values.client }}
{{- if not $values.command }}
  {{- fail "set training.command, such as [torchrun, train.py]" }}
{{- end }}
{{- if regexMatch "^(admin|gateway|(name|data)node(-[0-9]+)?)$" $values.name }}
  {{- fail (printf "training.name cannot be %s, which names a part of the cluster" $values.name) }}
{{- end }}
{{- if gt (len $job) 58 }}
  {{- fail (printf "%s is too long for its pods' host names: shorten training.name" $job) }}
{{- end -}}
# Gives the pods the names by which the ranks find each other.
apiVersion: v1
kind: Service
metadata:
  {{- include "phdfs.metadata" (append $component $values.name) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: {{ $job }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "phdfs.metadata" (append $component $values.name) | nindent 2 }}
spec:
  completionMode: Indexed
  completions: {{ int $values.pods }}
  parallelism: {{ int $values.pods }}
  # When one rank fails, so do all the others. This allows for three such failures.
  backoffLimit: {{ mul 3 $values.pods }}
  template:
    metadata:
      {{- include "phdfs.podMetadata" (append $component "") | nindent 6 }}
    spec:
      {{- include "phdfs.pod" $component | nindent 6 }}
      subdomain: {{ $job }}
      restartPolicy: Never
      containers:
        - {{ include "phdfs.container" $component | indent 10 | trim }}
            # A loader's workers hand batches over here, and a container's own is only 64 MiB.
            - { name: shm, mountPath: /dev/shm }
            {{- with $values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          command:
            {{- /* Kubernetes would expand $(NAME), and takes $$ for one $. */}}
            {{- range $values.command }}
            - {{ replace "$" "$$" . | quote }}
            {{- end }}
      {{- include "phdfs.volumes" (list $ "client" (print "client-" $client)) | nindent 6 }}
        - name: shm
          emptyDir: { medium: Memory }
        {{- with $values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
