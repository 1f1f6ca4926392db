- name: Require a wheel
  ansible.builtin.assert:
    that: instar_wheel | length > 0
    fail_msg: Set instar_wheel to the path of instar's wheel on the controller.
    quiet: true

- name: Make the folders
  ansible.builtin.file:
    path: "{{ item }}"
    state: directory
    mode: "0755"
  loop: ["{{ instar_venv }}", "{{ instar_dir or '/etc/instar' }}"]

- name: Make the virtual environment
  ansible.builtin.command:
    argv: ["{{ instar_python }}", -m, venv, "{{ instar_venv }}"]
    creates: "{{ instar_venv }}/bin/pip"

- name: Copy the wheel
  ansible.builtin.copy:
    src: "{{ instar_wheel }}"
    dest: "{{ instar_venv }}/{{ instar_wheel | basename }}"
    mode: "0644"
  register: instar_copied

- name: See whether that very wheel is installed
  ansible.builtin.command:
    argv: [grep, -qx, "{{ instar_copied.checksum }}", "{{ instar_venv }}/installed"]
  register: instar_installed
  changed_when: false
  failed_when: false

- name: Install it
  ansible.builtin.command:
    argv: "{{ [instar_venv ~ '/bin/python', '-m', 'pip', 'install', instar_venv ~ '/' ~ instar_wheel | basename]
      + instar_pip_args.split() + item }}"
  # pip skips a wheel whose version is installed, also if its code differs.
  loop: [[], [--force-reinstall, --no-deps]]
  when: instar_installed.rc != 0
  changed_when: true

- name: Note that it is
  ansible.builtin.copy:
    content: "{{ instar_copied.checksum }}"
    dest: "{{ instar_venv }}/installed"
    mode: "0644"

- name: Link the commands
  ansible.builtin.file:
    src: "{{ instar_venv }}/bin/{{ item }}"
    dest: "{{ instar_links }}/{{ item }}"
    state: link
    force: "{{ ansible_check_mode }}"
  loop: [instar, instard]
  when: instar_links | length > 0

- name: Write the config
  ansible.builtin.copy:
    content: "{{ instar_config }}"
    dest: "{{ instar_dir or '/etc/instar' }}/instar.toml"
    mode: "0600"
    backup: true
  when: instar_config is not none
  diff: false  # It may hold secrets.

- name: Run it under systemd
  when: instar_systemd | bool
  block:
    - name: Write the unit
      ansible.builtin.template:
        src: instar.service.j2
        dest: /etc/systemd/system/instar.service
        mode: "0644"
      register: instar_unit

    - name: Enable and start it
      ansible.builtin.systemd:
        name: instar
        enabled: true
        state: started
        daemon_reload: "{{ instar_unit is changed }}"

- name: Run it detached
  when: not instar_systemd | bool
  ansible.builtin.command:
    argv: ["{{ instar_venv }}/bin/instard", --detach, "--dir={{ instar_dir }}"]
  register: instar_started
  changed_when: instar_started.rc == 0
  failed_when: instar_started.rc != 0 and 'already running' not in instar_started.stderr

# The daemon is asked, not the tasks above, so that a run after a rollback tries again.
- name: See whether the daemon runs this code and config
  ansible.builtin.command:
    argv: ["{{ instar_venv }}/bin/instar", reconfigure, --dry-run, --json, "--dir={{ instar_dir }}"]
  register: instar_dry_run
  changed_when: instar_dry_run.rc != 0 or (instar_dry_run.stdout | from_json).changes | length > 0
  failed_when: false
  notify: Reconfigure instar
