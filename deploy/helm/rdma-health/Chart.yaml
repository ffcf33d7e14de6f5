apiVersion: v2
name: rdma-health
description: Predicts the limits that RDMA jobs really get, proves them on each HCA and names the fix
type: application
version: 0.2.0
appVersion: "0.2.0"
# The chart needs admission policies, and service account tokens that name the pod's node.
kubeVersion: ">=1.30.0-0"
