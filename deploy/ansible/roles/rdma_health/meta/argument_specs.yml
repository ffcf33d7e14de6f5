---
argument_specs:
  main:
    short_description: Installs and configures rdma-health, and adds its hooks to the scheduler
    options:
      rdma_health_package_dirs:
        description: >-
          Directories on the controller that hold one package for each format and architecture.
          If the list is empty, the package comes from the host's own repositories.
        type: list
        elements: path
      rdma_health_version:
        description: >-
          The version to take from a repository, with its revision, such as
          0.2.0+20270105093000.g1a2b3c4-1.
          Without it, whatever is installed stays.
        type: str
      rdma_health_config:
        description: All of config.toml, as a mapping. Without it, the file is left alone.
        type: dict
      rdma_health_hook_settings:
        description: All of hooks.conf, as a mapping. Without it, the file is left alone.
        type: dict
      rdma_health_hooks:
        description: The hooks to add to the scheduler. The role never removes a hook.
        type: list
        elements: str
        choices:
          - slurm-prolog
          - slurm-task-prolog
          - slurm-health-check
          - sge-prolog
          - sge-load-sensor
      rdma_health_hooks_despite_missing_nodes:
        description: Add hooks even if the scheduler has nodes that this run has not reached.
        type: bool
      rdma_health_slurm_conf:
        description: Where slurm.conf is, on the hosts that have one.
        type: path
      rdma_health_sge_admin_host:
        description: A host on which root may change Grid Engine's configuration.
        type: str
      rdma_health_sge_queues:
        description: The queues that get Grid Engine's hooks.
        type: list
        elements: str
      rdma_health_scheduler_environment:
        description: Environment variables for the scheduler's commands, such as PATH or SGE_ROOT.
        type: dict
      rdma_health_retest_host:
        description: >-
          The host of the inventory on which a timer runs `rdma-health retest`. The timer is turned
          off on all other hosts. Without this, it is left as it is everywhere.
        type: str
      rdma_health_retest_args:
        description: The arguments of `retest`, such as a hostlist. Without one, it asks Slurm.
        type: list
        elements: str
