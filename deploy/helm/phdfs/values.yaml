image:
  # Where you have pushed the image. It must be given.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets.
  pullSecrets: []

clusterDomain: cluster.local
# How long the cluster's DNS may give a pod's old address. A node counts as ready only after that.
dnsCacheSeconds: 30
# text or json
logFormat: text

# Keeps the pods of each kind apart. With `required: false` they may share a machine, whose loss may
# then take every replica of a block.
antiAffinity:
  required: true
  topologyKey: kubernetes.io/hostname

# Of every pod. Where the platform assigns the ids, set all three to null.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001

namenode:
  # The ids of pods 1, 2, 3 and so on. A namenode that has lost its volume needs a new one.
  ids: [1, 2, 3]
  # It should be on an SSD. An empty class is the cluster's default.
  volume: { size: 20Gi, storageClass: "" }
  # Keys of config.toml, such as `cache_size: 1 GiB` or `timing: { undo: 48h }`.
  settings: {}
  # NodePort or LoadBalancer gives each a UDP address for an admin outside the cluster.
  expose: ""
  exposeAnnotations: {}
  # The pods only wait, so that `phdfs admin restore` can run on their volumes.
  paused: false
  resources:
    requests: { cpu: 500m, memory: 1Gi }
  # These five are as in any pod, and each kind of pod below has them too.
  env: []
  nodeSelector: {}
  tolerations: []
  podAnnotations: {}
  serviceAccountName: ""

datanode:
  replicas: 3
  # Each gets this many volumes.
  disks: 1
  volume: { size: 100Gi, storageClass: "" }
  # The racks of datanodes 1, 2, 3 and so on. Replicas are spread over them.
  racks: []
  # Keys of config.toml, such as `index_cache_size: 1 GiB`.
  settings: {}
  # The page cache counts towards a limit on memory, so a low one slows every epoch.
  resources:
    requests: { cpu: "1", memory: 2Gi }

# A pod that has an admin's config, for `kubectl exec`. It needs the Secret RELEASE-client-admin.
admin:
  enabled: true
  resources:
    requests: { cpu: 10m, memory: 64Mi }

# It needs the Secret RELEASE-client-gateway, which must be an admin's.
gateway:
  enabled: false
  replicas: 2
  # A Secret of the type kubernetes.io/tls, for the name by which callers reach it. It must be given.
  tlsSecret: ""
  # The name in BUCKET.NAME, for S3 clients that put the bucket in the host.
  s3Domain: ""
  # Also serve WebHDFS.
  webhdfs: false
  service: { type: ClusterIP, annotations: {} }
  resources:
    requests: { cpu: 500m, memory: 1536Mi }

# Keys of the client.toml in the ConfigMap RELEASE-client, such as `memory_budget: 1 GiB`.
client:
  settings: {}

# Both need the Prometheus Operator. The nodes' pods also have prometheus.io annotations.
metrics:
  podMonitor: false
  # Give it as `--set-file metrics.rules=deploy/alerts.yml`.
  rules: ""
  # Those by which your Prometheus selects monitors and rules.
  labels: {}

# An example Job, which is rendered if it has a name. See docs/recipes/kubernetes.md.
training:
  name: ""
  # It reads with the certificate in the Secret RELEASE-client-NAME.
  client: ""
  # One with PyTorch, the phdfs wheel and your script. By default the phdfs image, which has no Python.
  image: ""
  command: []
  # torchrun finds the other pods by its environment.
  pods: 1
  resources: {}
  # For checkpoints. The rest of the filesystem is read-only, but for /tmp.
  volumes: []
  volumeMounts: []
