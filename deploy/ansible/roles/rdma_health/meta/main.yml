---
galaxy_info:
  role_name: rdma_health
  namespace: rdma_health
  author: rdma-health
  description: Installs and configures rdma-health, and adds its hooks to the scheduler
  license: Apache-2.0
  min_ansible_version: "2.19"
  platforms:
    - name: Debian
    - name: EL
dependencies: []
