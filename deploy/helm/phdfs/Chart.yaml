apiVersion: v2
name: phdfs
description: A distributed store for deep-learning datasets
type: application
version: 0.2.0
appVersion: 0.2.0
# For StatefulSets that count from 1, as the nodes' certificates do.
kubeVersion: ">=1.27.0-0"
