# Sourced by scripts/run and scripts/test. Says everything on stderr, and never reads stdin.

root=$(dirname -- "$(dirname -- "$(readlink -f -- "$0")")")
venv=${XDG_CACHE_HOME:-$HOME/.cache}/cotal-codex/venv-$(printf %s "$root" | cksum | cut -d' ' -f1)

# All that an install takes from the checkout and later runs.
sources="pyproject.toml constraints.txt mesh connector_codex"

fail() {
    echo "[cotal-codex] $*" >&2
    exit 1
}

# system_install PACKAGE [HOMEBREW'S NAME FOR IT]
system_install() {
    echo "Installing $1"
    if command -v apt-get >/dev/null; then
        sudo=$([ "$(id -u)" = 0 ] || echo sudo)
        apt="$sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq"
        # One unreachable source fails the update, though the others may have what we need.
        $apt update || true
        $apt install -y --no-install-recommends "$1" >/dev/null
    elif command -v brew >/dev/null; then
        brew install "${2:-$1}"
    else
        false
    fi || fail "Could not install $1. Install it with your package manager, then try again."
}

# need PROGRAM [DEBIAN'S PACKAGE]
need() {
    PATH=$PATH:/usr/sbin command -v "$1" >/dev/null || system_install "${2:-$1}" "$1"
}

find_python() {
    for python in python3 python3.14 python3.13 python3.12 python3.11; do
        "$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && return
    done
    fail "Python 3.11 or later is needed. Install it, then try again."
}

make_venv() {
    find_python
    # Debian ships Python without the part that puts pip into a new environment.
    "$python" -I -c 'import ensurepip' 2>/dev/null || system_install "$python-venv"
    "$python" -I -m venv --clear "$venv"
}

pip_install() {
    "$venv/bin/python" -I -m pip install --disable-pip-version-check \
        --constraint "$root/constraints.txt" "$1" >"$venv/pip.log" 2>&1 && return
    tail -n 20 "$venv/pip.log"
    fail "pip could not install the project. Its whole log is $venv/pip.log."
}

# install_project EXTRAS
# A copy and no editable install: the checkout is often the workspace, where the model writes.
install_project() {
    wanted="$(cd "$root" && find $sources -type f ! -name '*.pyc' -exec cksum {} + | sort | cksum) $1"
    installed=$([ -x "$venv/bin/python" ] && cat "$venv/installed" 2>/dev/null) || make_venv
    case $installed in "$wanted"*) return ;; esac

    echo "Installing cotal-codex into $venv. The first time takes a minute."
    : >"$venv/installed"
    # Built apart from the checkout, whose other files could plant a build hook or link to a secret.
    rm -rf "$venv/source"
    mkdir "$venv/source"
    (cd "$root" && cp -R $sources "$venv/source")
    : >"$venv/source/README.md"
    pip_install "$venv/source[$1]"
    echo "$wanted" >"$venv/installed"
}

# Where AppArmor restricts user namespaces, only the system's bubblewrap can be allowed them. Allowing
# it is a security setting, so that is left to the operator, and the peer's error gives the steps.
need_bubblewrap() {
    restricted=$(PATH=$PATH:/usr/sbin sysctl -n kernel.apparmor_restrict_unprivileged_userns 2>/dev/null) || true
    [ "$restricted" != 1 ] || need bwrap bubblewrap
}

# set_up EXTRAS
set_up() (
    cd /
    [ -n "${NATS_SERVER_BIN:-}" ] || need nats-server
    need git
    need_bubblewrap
    install_project "$1"
) </dev/null >&2
