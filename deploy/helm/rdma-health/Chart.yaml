apiVersion: v2
name: rdma-health
description: Predicts the limits that RDMA jobs really get, proves them on each HCA and names the fix
type: application
version: 0.2.0
appVersion: "0.2.0"
# From 1.30, a pod's token names its node, and the API server has admission policies.
kubeVersion: ">=1.30.0-0"
