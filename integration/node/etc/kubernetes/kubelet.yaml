apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/warmpod/cri.sock
staticPodPath: /etc/kubernetes/manifests
cgroupDriver: cgroupfs
failSwapOn: false
resolvConf: ""
makeIPTablesUtilChains: false
imageGCHighThresholdPercent: 100
imageGCLowThresholdPercent: 99
evictionHard:
  memory.available: 0%
  nodefs.available: 0%
  nodefs.inodesFree: 0%
  imagefs.available: 0%
crashLoopBackOff:
  maxContainerRestartPeriod: 1s
featureGates:
  ImageVolume: true
  KubeletCrashLoopBackOffMax: true
tlsCertFile: /etc/kubernetes/server.crt
tlsPrivateKeyFile: /etc/kubernetes/server.key
authentication:
  x509:
    clientCAFile: /etc/kubernetes/ca.crt
