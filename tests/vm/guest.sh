#!/bin/bash
# Runs in the guest, once for each boot. With an argument, it runs that test file alone, in one boot.
set -eu
if [[ $VM_BOOT == 1 ]]; then
    mkdir /opt/tree
    tar -C /opt/tree --no-same-owner -xf tree.tar
    chmod 755 /opt/tree
    python3 -m venv --without-pip /opt/instar
    site=$(echo /opt/instar/lib/python3*/site-packages)
    rmdir "$site" && mv /opt/tree/site "$site"
    for entry in instar:instarctl.main instard:instard.front.main; do
        printf '#!/opt/instar/bin/python\nfrom %s import main\nraise SystemExit(main())\n' "${entry#*:}" \
            >"/opt/instar/bin/${entry%:*}"
        chmod 755 "/opt/instar/bin/${entry%:*}"
        ln -s "/opt/instar/bin/${entry%:*}" /usr/local/bin/
    done
    fallocate -l 256M /swap && chmod 600 /swap && mkswap -q /swap && swapon /swap
    tests=(tests/cgroups/test_cgroups.py tests/cgroups/test_limits.py tests/vm/first_boot.py)
elif [[ $VM_BOOT == 2 ]]; then
    tests=(tests/vm/second_boot.py)
else
    tests=(tests/vm/third_boot.py tests/vm/package.py)
fi
[[ -z ${1:-} ]] || tests=("$1")
cd /opt/tree
# A daemon takes seconds to start here, so leave to the host what needs neither systemd nor v2.
skipped="v1 or none or time_can_be_changed or require_refuses or no_job_could_run"
INSTAR_TEST_GUEST=1 INSTAR_TEST_PATIENCE=120 /opt/instar/bin/python -m pytest -vv --tb=short --durations=12 \
    --timeout=900 -p no:cacheprovider -k "not ($skipped)" "${tests[@]}" | sed -u 's/^/guest: /'
if [[ ${PIPESTATUS[0]} != 0 ]]; then
    journalctl --no-pager --output=short-monotonic --lines=25 --identifier=instard --identifier=instar
    exit 1
fi
echo "$VM_BOOT" >>/mnt/share/passed
[[ -z ${1:-} ]] || exit 0
[[ $VM_BOOT != 1 ]] || exit 194
[[ $VM_BOOT != 2 ]] || exec /opt/instar/bin/python -m tests.support.power
