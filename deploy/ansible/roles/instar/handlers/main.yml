- name: Reconfigure instar  # A rollback exits 1, which fails the play with its cause.
  ansible.builtin.command:
    argv: ["{{ instar_venv }}/bin/instar", reconfigure, "--dir={{ instar_dir }}"]
  changed_when: true
