---
# Both files are checked before either is written. Ansible's `validate` would check them one at a
# time, and not at all in check mode.
- name: Check the new config.toml
  ansible.builtin.command:
    argv: [/usr/bin/rdma-health, check-config, --config=/dev/stdin, --no-hooks]
    stdin: "{{ rdma_health_config | rdma_health_config_toml }}"
  check_mode: false
  changed_when: false
  when: rdma_health_config is not none and rdma_health_is_there

- name: Check the new hooks.conf
  ansible.builtin.command:
    argv: [/usr/bin/rdma-health, check-config, --config=/dev/null, --hooks=/dev/stdin]
    stdin: "{{ rdma_health_hook_settings | rdma_health_hooks_conf }}"
  check_mode: false
  changed_when: false
  when: rdma_health_hook_settings is not none and rdma_health_is_there

- name: Write hooks.conf
  ansible.builtin.copy:
    content: "{{ rdma_health_hook_settings | rdma_health_hooks_conf }}"
    dest: /etc/rdma-health/hooks.conf
    owner: root
    group: root
    mode: "0644"
  when: rdma_health_hook_settings is not none

- name: Write config.toml
  ansible.builtin.copy:
    content: "{{ rdma_health_config | rdma_health_config_toml }}"
    dest: /etc/rdma-health/config.toml
    owner: root
    group: root
    mode: "0644"
  when: rdma_health_config is not none
  notify: Reload rdma-health

# Reload now. If a later task failed, the handler would not run, and the next run would see no
# change and so would not reload either.
- name: Reload at once
  ansible.builtin.meta: flush_handlers
