# tools/make_deb.py puts this at the top of each maintainer script.
#
# dpkg replaces files under running programs, so nothing runs from those that it owns, in $top/unpacked. postinst makes
# a build of them in $top/builds, tries it, and only then points $top/current at it.
set -e
umask 022
unset INSTAR_DIR INSTAR_SOCKET PYTHONHOME PYTHONPATH

top=/usr/lib/instar
run=/run/instar
state=/var/lib/instar
config=/etc/instar/instar.toml
earlier_config=$config.dpkg-before
unit=instar.service

say() {
    printf 'instar: %s\n' "$@" >&2 || true # The terminal may have gone.
}

if [ -n "$DPKG_ROOT" ]; then
    say "this script would act on /, not on $DPKG_ROOT; run dpkg without --force-script-chrootless"
    exit 1
fi

# A script outlives a dpkg that is killed, and then dpkg's own lock does not keep the next one out.
take_turn() {
    mkdir -p "$top"
    (umask 077 && : >>"$top/lock")
    exec 9<"$top/lock"
    if ! flock --nonblock 9; then
        say "waiting for an earlier install to end"
        flock 9
    fi
    rm -f "$run/next-python" # One that was killed leaves it.
}

has_systemd() {
    [ -d /run/systemd/system ]
}

# Sets $front to the pid of the system's instard. A chroot may share /run and /proc with its host.
find_front() {
    front=$(cat "$run/instard.pid" 2>/dev/null) &&
        grep -qsx instard "/proc/$front/comm" &&
        [ "$(stat -Lc %d:%i "/proc/$front/root" 2>/dev/null)" = "$(stat -Lc %d:%i /)" ]
}

front_is_ours() {
    grep -qszxE '(/usr)?/bin/instard' "/proc/$front/cmdline"
}

# Every process that imports from a build holds a shared lock on it; see _instar_build.py.
delete_unused_builds() {
    for each in "$top"/builds/*; do
        if [ -d "$each" ] && ! [ "$each" -ef "$top/current" ]; then
            flock --nonblock "$each" rm -rf "$each" || true
        fi
    done
}
