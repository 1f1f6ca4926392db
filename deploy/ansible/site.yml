# ansible-playbook -i INVENTORY site.yml -e instar_wheel=/path/to/instar.whl
- name: Install or upgrade instar
  hosts: all
  become: true
  serial: [1, 25%]
  any_errors_fatal: true
  roles: [instar]
