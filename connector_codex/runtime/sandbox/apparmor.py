"""What to do where AppArmor keeps bubblewrap from making a sandbox, as on Ubuntu 24.04."""

from contextlib import suppress
from pathlib import Path

RESTRICTION = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")

REMEDY = (
    "AppArmor restricts user namespaces on this machine. To let /usr/bin/bwrap make them, run "
    "`sudo apt-get install bubblewrap apparmor-profiles && "
    "sudo cp /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && "
    "sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict`. "
    "From Ubuntu 25.04 on, it is enough to install bubblewrap."
)


def restricts_namespaces() -> bool:
    with suppress(OSError):
        return RESTRICTION.read_text().strip() == "1"
    return False
