---
- name: Learn the architecture and the package manager
  ansible.builtin.setup:
    gather_subset: ["!all", "!min", platform, pkg_mgr]
  when: ansible_facts.pkg_mgr is undefined or ansible_facts.architecture is undefined

- name: Refuse a host for which there is no format
  ansible.builtin.fail:
    msg: There are packages for apt and dnf, and this host has {{ ansible_facts.pkg_mgr }}.
  when: rdma_health_manager not in rdma_health_formats

- name: Refuse to guess among the files
  ansible.builtin.fail:
    msg: >-
      This host needs one file that matches {{ rdma_health_package_patterns | join(' or ') }}, and there are
      {{ rdma_health_package_files | length }}. Run deploy/packaging/build {{ rdma_health_machine }},
      or set rdma_health_package_dirs.
  when:
    - rdma_health_package_dirs | length > 0
    - rdma_health_package_files | length != 1

- name: Ask which version is installed
  ansible.builtin.command:
    argv: "{{ rdma_health_format.query }}"
  register: rdma_health_query
  check_mode: false
  changed_when: false
  failed_when: rdma_health_query.rc not in [0, 1]

- name: Say what would be installed
  ansible.builtin.debug:
    msg: "{{ rdma_health_package_files[0] if rdma_health_package_dirs else 'rdma-health ' ~ rdma_health_wanted }}"
  changed_when: true
  when: not rdma_health_is_there

- name: Install what is due
  ansible.builtin.include_tasks: "{{ 'from_file.yml' if rdma_health_package_dirs else 'from_repository.yml' }}"
  when: rdma_health_is_due and not ansible_check_mode
