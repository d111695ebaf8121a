image:
  # Required. Build it from configs/image/Containerfile, and push it to a registry of yours.
  repository: ""
  # The chart's appVersion, unless given.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# present installs warmpod on each selected node. absent takes it off them.
# `helm uninstall` alone leaves the nodes as they are.
state: present

# The text of /etc/warmpod/config.toml. Empty leaves each node's own file alone.
# It is visible to whoever can read the DaemonSet, so put no secret in it.
config: ""

# An existing Secret, whose key cluster.key becomes /etc/warmpod/cluster.key.
keySecret: ""

# The folder for snapshots. Put it on local NVMe. Empty leaves it as the config has it.
stateDir: ""

store:
  # s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX, oci://REGISTRY/REPOSITORY, or a folder.
  url: ""
  region: ""
  endpoint: ""
  # Variables for the store's library, such as AWS_ROLE_ARN or HTTPS_PROXY. Put no secret here.
  env: {}
  # An existing Secret, whose entries become the files in /etc/warmpod/store.
  secret: ""
  # For web identity. The pod keeps a token for this audience in /run/warmpod/store-token.
  tokenAudience: ""

# Give new nodes a taint with this key, and no pod gets there before warmpod. The pod removes it.
# Empty gives the pod no rights at all.
startupTaint: startup-taint.cluster-autoscaler.kubernetes.io/warmpod

# The custom resources and roles in files/cluster.yaml, which `kubectl warmpod` needs.
# With several releases of this chart in one cluster, leave it on in only one.
kubectlPlugin: true

# The admission policy in files/startup-probes.yaml, if the cluster has MutatingAdmissionPolicy.
# It too belongs in only one release.
shortenStartupProbes: true

# How long each of a node's services may take to be healthy again, before all is taken back.
timeout: 2m

# An install restarts a node's containerd and kubelet, so nodes are opted in by a label.
nodeSelector:
  warmpod.io/install: "true"
affinity: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule

# How many nodes an upgrade works on at once. One that fails holds up the rest.
maxUnavailable: 1
priorityClassName: ""
