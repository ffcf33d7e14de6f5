# The alerts and dashboards use these rules. A node is identified by `cluster` and `instance`.
groups:
  - name: rdma-health-peers
    interval: 1m
    rules:
      # A node's peers share its cluster, role and class. A node with both roles counts as compute.
      - record: instance:rdma_health_peer_group
        expr: |
          group by (cluster, instance, role) (
            rdma_health_role{role="compute"}
            or on (cluster, instance) rdma_health_role{role="submit"}
            or on (cluster, instance) rdma_health_info
          )
          * on (cluster, instance) group_left (class)
          group by (cluster, instance, class) (
            rdma_health_class or on (cluster, instance) rdma_health_info
          )

      # The memlock limits that affect jobs, for the launchers that count towards the verdict.
      - record: instance_trait:rdma_health_memlock_bytes
        labels: {trait: job_memlock}
        expr: |
          min by (cluster, instance, launcher) (rdma_health_job_memlock_bytes{bound="soft"})
          and on (cluster, instance, launcher) rdma_health_launcher_ready
      - record: instance_trait:rdma_health_memlock_bytes
        labels: {trait: submit_memlock}
        expr: min by (cluster, instance, launcher) (rdma_health_submit_memlock_bytes)

      # A trait is a property that peers should have in common. Its value is in the label `value`.
      # A memlock limit of an eighth of the RAM, which systemd sets, counts as the same value on
      # every node, whatever the size of its RAM.
      - record: instance_trait:rdma_health_value
        expr: |
          label_replace(
            group by (cluster, instance, trait, launcher) (
              abs(
                instance_trait:rdma_health_memlock_bytes * 8
                / on (cluster, instance) group_left ()
                max by (cluster, instance) (rdma_health_memory_bytes) - 1
              ) < 0.01
            ),
            "value", "RAM/8", "", ""
          )
          or on (cluster, instance, trait, launcher)
          count_values by (cluster, instance, trait, launcher) (
            "value", instance_trait:rdma_health_memlock_bytes
          )
      - record: instance_trait:rdma_health_value
        labels: {trait: job_nofile}
        expr: |
          count_values by (cluster, instance, launcher) (
            "value",
            rdma_health_job_nofile{bound="soft"}
            and on (cluster, instance, launcher) rdma_health_launcher_ready
          )
      - record: instance_trait:rdma_health_value
        labels: {trait: memlock_propagated}
        expr: |
          count_values by (cluster, instance, launcher) (
            "value", rdma_health_job_memlock_from_submitter{launcher="slurm"}
          )
      # Hardware is compared only among compute nodes and hosts with no role, because a submit host
      # may have no HCA. Older daemons export no rail metrics and count every port, so the label
      # `object` keeps their totals from being compared with those of newer daemons.
      - record: instance:rdma_health_hardware_peer
        expr: |
          (
            label_replace(group by (cluster, instance) (rdma_health_rails), "object", "rails", "", "")
            or on (cluster, instance) group by (cluster, instance) (rdma_health_info)
          )
          and on (cluster, instance) instance:rdma_health_peer_group{role!="submit"}
      # Devices that have no rail, such as management NICs. They are left out of all comparisons.
      - record: instance_device:rdma_health_without_rail
        expr: |
          group by (cluster, instance, device) (rdma_health_device_info)
          and on (cluster, instance) rdma_health_rails
          unless on (cluster, instance, device) rdma_health_rail_info
      - record: instance_trait:rdma_health_value
        labels: {trait: usable_devices}
        expr: |
          count_values by (cluster, instance, object) (
            "value",
            (
              sum by (cluster, instance) (
                rdma_health_device_usable
                unless on (cluster, instance, device) instance_device:rdma_health_without_rail
              )
              or 0 * group by (cluster, instance) (rdma_health_status{status!="unknown"} == 1)
            )
            * on (cluster, instance) group_left (object) instance:rdma_health_hardware_peer
          )
      - record: instance_trait:rdma_health_value
        labels: {trait: active_ports}
        expr: |
          count_values by (cluster, instance, object) (
            "value",
            sum by (cluster, instance) (
              rdma_health_rail_active
              or (rdma_health_port_active unless on (cluster, instance) rdma_health_rails)
            )
            * on (cluster, instance) group_left (object) instance:rdma_health_hardware_peer
          )
      - record: instance_trait:rdma_health_value
        labels: {trait: port_gbps}
        expr: |
          count_values by (cluster, instance, object) (
            "value",
            sum by (cluster, instance) (
              rdma_health_port_rate_bytes_per_second and (
                rdma_health_rail_active
                or (rdma_health_port_active unless on (cluster, instance) rdma_health_rails)
              ) == 1
            ) * 8 / 1e9
            * on (cluster, instance) group_left (object) instance:rdma_health_hardware_peer
          )
      # Firmware and object limits are compared between devices of the same model. If a class sets
      # min_firmware, firmware is not compared, because each node checks its own against the class.
      - record: instance_trait:rdma_health_value
        labels: {trait: firmware}
        expr: |
          group by (cluster, instance, model, value) (
            label_replace(rdma_health_device_info{firmware!=""}, "value", "$1", "firmware", "(.*)")
            unless on (cluster, instance, device) instance_device:rdma_health_without_rail
            unless on (cluster, instance) rdma_health_class_min_firmware_info
          )
      - record: instance_trait:rdma_health_value
        labels: {trait: max_objects}
        expr: |
          count_values by (cluster, instance, model, object) (
            "value",
            min by (cluster, instance, model, object) (
              rdma_health_device_max_objects{object=~"cq|qp|mr"}
              * on (cluster, instance, device) group_left (model)
              topk by (cluster, instance, device) (1, rdma_health_device_info)
              unless on (cluster, instance, device) instance_device:rdma_health_without_rail
            )
          )

      # An active rail is compared with its peers' rail of the same name.
      - record: instance_trait:rdma_health_value
        labels: {trait: rail_mtu}
        expr: |
          count_values by (cluster, instance, device, port) (
            "value",
            rdma_health_rail_mtu_bytes and rdma_health_rail_active == 1
            and on (cluster, instance) instance:rdma_health_hardware_peer
          )
      - record: instance_trait:rdma_health_value
        labels: {trait: rail_gid_index}
        expr: |
          count_values by (cluster, instance, device, port) (
            "value",
            rdma_health_rail_routable_gid_index and rdma_health_rail_active == 1
            and on (cluster, instance) instance:rdma_health_hardware_peer
          )
      # The membership bit is ignored, because a limited member can talk to a full member.
      - record: instance_trait:rdma_health_value
        labels: {trait: rail_partition}
        expr: |
          count_values by (cluster, instance, device, port, library) (
            "value",
            rdma_health_rail_pkey % 32768 and ignoring (library) rdma_health_rail_active == 1
            and on (cluster, instance) instance:rdma_health_hardware_peer
          )
      - record: instance_trait:rdma_health_value
        labels: {trait: rail_network}
        expr: |
          group by (cluster, instance, device, port, value) (
            label_join(rdma_health_rail_info{network!=""}, "value", " ", "transport", "network")
            and on (cluster, instance, device, port) rdma_health_rail_active == 1
            and on (cluster, instance) instance:rdma_health_hardware_peer
          )

      # How many of a group's nodes have each value.
      - record: peers_trait:rdma_health_nodes
        expr: |
          count without (instance) (
            instance_trait:rdma_health_value
            * on (cluster, instance) group_left (role, class) instance:rdma_health_peer_group
          )
      # A value is an outlier unless more than half of the peers that have the trait share it.
      - record: instance_trait:rdma_health_outlier
        expr: |
          instance_trait:rdma_health_value
          * on (cluster, instance) group_left (role, class) instance:rdma_health_peer_group
          and ignoring (instance) (
            2 * peers_trait:rdma_health_nodes
            <= ignoring (value) group_left ()
            count without (instance) (group without (value) (instance_trait:rdma_health_value)
              * on (cluster, instance) group_left (role, class) instance:rdma_health_peer_group)
          )
      # A rail's name is an outlier unless more than half of the peers have a rail of that name.
      # EFA is left out, because jobs do not select EFA devices by name.
      - record: peers_rail:rdma_health_nodes
        expr: |
          count by (cluster, role, class, device, port) (
            group by (cluster, instance, device, port) (rdma_health_rail_info{transport!="efa"})
            * on (cluster, instance) group_left (role, class)
            instance:rdma_health_peer_group{role!="submit"}
          )
      - record: instance_trait:rdma_health_outlier
        labels: {trait: rail_name}
        expr: |
          group by (cluster, instance, device, port) (rdma_health_rail_info{transport!="efa"})
          * on (cluster, instance) group_left (role, class) instance:rdma_health_peer_group
          and ignoring (instance) (
            2 * peers_rail:rdma_health_nodes
            <= on (cluster, role, class) group_left ()
            count by (cluster, role, class) (
              instance:rdma_health_peer_group and on (cluster, instance) rdma_health_rails > 0
            )
          )

  # One series for each problem of each node. An alert counts the nodes that have its problem.
  - name: rdma-health-problems
    interval: 30s
    rules:
      - record: instance:rdma_health_problem
        labels: {problem: launcher_not_ready}
        expr: |
          group by (cluster, instance, launcher, code) (
            rdma_health_finding{severity="fail", scope="node", launcher!=""}
            or
            rdma_health_launcher_ready == 0
            unless on (cluster, instance) rdma_health_finding{severity="fail"}
          )
      - record: instance:rdma_health_problem
        labels: {problem: node_failing}
        expr: |
          group by (cluster, instance, code) (
            rdma_health_finding{severity="fail", scope="node", launcher=""}
          )
      # A submit host sends less memlock than is needed by the compute nodes that would apply it.
      - record: instance:rdma_health_problem
        labels: {problem: submit_limit_drift, code: slurm_propagates_low_memlock}
        expr: |
          group by (cluster, instance, launcher) (
            rdma_health_submit_memlock_bytes
            < on (cluster, launcher) group_left ()
            max by (cluster, launcher) (
              (
                rdma_health_job_memlock_from_submitter == 1
                and on (cluster, instance) rdma_health_role{role="compute"}
                and on (cluster, instance) rdma_health_device_usable == 1
              )
              * on (cluster, instance) group_left ()
              max by (cluster, instance) (rdma_health_required_memlock_bytes)
            )
          )
      - record: instance:rdma_health_problem
        labels: {problem: node_suspected}
        expr: |
          group by (cluster, instance, code) (rdma_health_blame_timestamp_seconds{state="suspected"})
          unless on (cluster, instance) instance:rdma_health_problem{problem="node_failing"}
      - record: instance:rdma_health_problem
        labels: {problem: submit_host_warning}
        expr: |
          group by (cluster, instance, code) (rdma_health_finding{severity!="info", scope="submit"})
          unless on (cluster, instance, code)
          instance:rdma_health_problem{problem="submit_limit_drift"}
      - record: instance:rdma_health_problem
        labels: {problem: trial_failing}
        expr: group by (cluster, instance, step) (rdma_health_trial_success == 0)
      - record: instance:rdma_health_problem
        labels: {problem: trial_stuck}
        expr: |
          group by (cluster, instance, code) (
            rdma_health_finding{code=~"trial_stuck|trial_crashed"}
          )
      - record: instance:rdma_health_problem
        labels: {problem: restart_lowers_limit}
        expr: |
          group by (cluster, instance, launcher) (
            rdma_health_finding{severity="warn", scope="node", code="restart_lowers_limit"}
          )
      - record: instance:rdma_health_problem
        labels: {problem: node_warning}
        expr: |
          group by (cluster, instance, code) (
            rdma_health_finding{severity="warn", scope="node", code!="restart_lowers_limit"}
          )
      - record: instance:rdma_health_problem
        labels: {problem: jobs_at_risk}
        expr: |
          group by (cluster, instance, code) (rdma_health_finding{severity!="info", scope="job"})
      # A failing node is left out, because it already has a critical alert.
      - record: instance:rdma_health_problem
        labels: {problem: differs_from_peers}
        expr: |
          group by (cluster, instance, trait) (instance_trait:rdma_health_outlier{trait!~"rail_.*"})
          unless on (cluster, instance)
          instance:rdma_health_problem{problem=~"launcher_not_ready|node_failing|submit_limit_drift"}
      - record: instance:rdma_health_problem
        labels: {problem: rail_differs_from_peers}
        expr: |
          group by (cluster, instance, trait) (instance_trait:rdma_health_outlier{trait=~"rail_.*"})
          unless on (cluster, instance) instance:rdma_health_problem{problem="node_failing"}
      # A timestamp that is old but still advancing only means that the node's clock is wrong.
      - record: instance:rdma_health_problem
        labels: {problem: collection_stale}
        expr: |
          group by (cluster, instance) (
            time() - rdma_health_last_collection_timestamp_seconds
              > 3 * rdma_health_collection_interval_seconds
            and changes(rdma_health_last_collection_timestamp_seconds[3m]) == 0
          )
      # The status warn can hide an unknown, so `has_unknown` is checked too. The status is still
      # needed, because 0.1.0 does not export `has_unknown`. A failing node has its own alert.
      - record: instance:rdma_health_problem
        labels: {problem: status_unknown}
        expr: |
          group by (cluster, instance) (
            rdma_health_status{status="unknown"} == 1
            or rdma_health_launcher_status{status="unknown"} == 1
            or (
              rdma_health_has_unknown == 1
              and on (cluster, instance) rdma_health_status{status="warn"} == 1
            )
          )
          unless on (cluster, instance)
          instance:rdma_health_problem{problem=~"trial_stuck|collection_stale"}
      # This includes a target at which something other than rdma-health answers.
      - record: instance:rdma_health_problem
        labels: {problem: exporter_down}
        expr: |
          group by (cluster, instance) (up{job="rdma-health"})
          unless on (cluster, instance) rdma_health_status

      # The end of each mute. It is carried over while the node does not answer, as in a reboot.
      - record: instance:rdma_health_mute_end:timestamp_seconds
        expr: |
          (
            max by (cluster, instance, host) (rdma_health_mute_end_timestamp_seconds)
            or on (cluster, instance) (
              instance:rdma_health_mute_end:timestamp_seconds
              unless on (cluster, instance) rdma_health_last_collection_timestamp_seconds
            )
          ) > time()

      # The time at which each problem began, carried over from the last evaluation. The alerts use
      # this instead of `for`, which would time the whole cluster: among thousands of nodes, some
      # node is always rebooting. A muted node has no such series, and so no alert.
      - record: instance:rdma_health_problem:start_time_seconds
        expr: |
          (
            instance:rdma_health_problem:start_time_seconds and instance:rdma_health_problem
            or instance:rdma_health_problem * time()
          )
          unless on (cluster, instance) instance:rdma_health_mute_end:timestamp_seconds

  # The metrics of a scheduled `preflight --metrics`, served by node_exporter. Rank 0 may be on
  # another host each night and leave an old file behind, so only a cluster's newest run counts.
  - name: rdma-health-preflight
    interval: 1m
    rules:
      # The time of the newest run is remembered for a while, so that an older run does not count as
      # the newest while an exporter is down.
      - record: cluster:rdma_health_preflight_end:timestamp_seconds
        expr: max by (cluster) (last_over_time(rdma_health_preflight_end_timestamp_seconds[3d]))
      - record: instance:rdma_health_preflight_newest
        expr: |
          topk by (cluster) (1, group by (cluster, instance) (
            rdma_health_preflight_end_timestamp_seconds
            == on (cluster) group_left () cluster:rdma_health_preflight_end:timestamp_seconds
          ))
      - record: host:rdma_health_preflight_finding
        expr: |
          group by (cluster, host, device, code, severity) (
            rdma_health_preflight_finding
            and on (cluster, instance) instance:rdma_health_preflight_newest
          )
          unless on (cluster, host) instance:rdma_health_mute_end:timestamp_seconds
      # A fault on up to three hosts has one series for each host. A fault on more hosts has a
      # single series, whose value is the number of hosts.
      - record: cause:rdma_health_preflight_hosts
        expr: |
          count without (host) (host:rdma_health_preflight_finding) > 3
          or ignoring (host) host:rdma_health_preflight_finding
