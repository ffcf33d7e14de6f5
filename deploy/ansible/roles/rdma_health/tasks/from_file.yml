---
- name: Make a folder for the package
  ansible.builtin.tempfile:
    state: directory
  register: rdma_health_folder

- name: Install the file, and leave no copy
  vars:
    rdma_health_copy: "{{ rdma_health_folder.path }}/{{ rdma_health_package_files[0] | basename }}"
  block:
    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ rdma_health_package_files[0] }}"
        dest: "{{ rdma_health_copy }}"
        mode: "0644"

    - name: Install the copy
      ansible.builtin.command:
        argv: "{{ rdma_health_format.install + [rdma_health_copy] }}"
      environment:
        DEBIAN_FRONTEND: noninteractive
      changed_when: true
  always:
    - name: Remove the folder
      ansible.builtin.file:
        path: "{{ rdma_health_folder.path }}"
        state: absent
