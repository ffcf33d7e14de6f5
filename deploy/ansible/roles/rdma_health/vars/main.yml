---
# Ansible's own modules for apt and dnf need Python bindings, which minimal hosts lack, and which
# RHEL 8 has only for a Python that Ansible no longer runs on.
rdma_health_formats:
  apt:
    suffix: "_{{ {'x86_64': 'amd64', 'aarch64': 'arm64'}.get(rdma_health_machine, rdma_health_machine) }}.deb"
    query: [dpkg-query, --show, "--showformat=${db:Status-Status} ${Version}", rdma-health]
    refresh: [apt-get, update]
    install:
      - apt-get
      - install
      - --yes
      - --no-remove
      - --allow-downgrades
      - --option=DPkg::Lock::Timeout=300
      - --option=DPkg::Options::=--force-confold
    before_version: "="
  dnf:
    suffix: ".{{ rdma_health_machine }}.rpm"
    query: [rpm, --query, "--queryformat=installed %{VERSION}-%{RELEASE}", rdma-health]
    refresh: [dnf, clean, expire-cache]
    install: [dnf, install, --assumeyes]
    before_version: "-"
rdma_health_machine: "{{ ansible_facts.architecture }}"
rdma_health_manager: "{{ ansible_facts.pkg_mgr | replace('dnf5', 'dnf') }}"
rdma_health_format: "{{ rdma_health_formats[rdma_health_manager] }}"

rdma_health_package_files: >-
  {{ query('ansible.builtin.fileglob', *rdma_health_package_patterns) }}
rdma_health_package_patterns: >-
  {{ [rdma_health_package_dirs] | flatten
     | product(['/rdma-health[-_][0-9]*' ~ rdma_health_format.suffix]) | map('join') | list }}
rdma_health_wanted: >-
  {{ (rdma_health_package_files[0] | basename)['rdma-health-' | length:-(rdma_health_format.suffix | length)]
     if rdma_health_package_dirs else rdma_health_version }}
rdma_health_installed: >-
  {{ rdma_health_query.stdout | regex_findall('^installed (.+)') | join }}
rdma_health_is_due: "{{ not rdma_health_installed or rdma_health_wanted not in ['', rdma_health_installed] }}"
# In check mode the package is not really installed, so its program and unit may be missing.
rdma_health_is_there: "{{ not (ansible_check_mode and rdma_health_is_due) }}"

# The names of the hosts on which no task has failed so far.
rdma_health_reached: >-
  {{ ansible_play_hosts + ansible_play_hosts | map('extract', hostvars, 'ansible_facts')
     | selectattr('hostname', 'defined') | map(attribute='hostname') | list }}
