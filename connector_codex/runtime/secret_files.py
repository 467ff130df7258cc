"""The one list of the operator's files that senders do not get unless a flag names them.

    kind           for example                 withheld
    settings       .env, pip.conf, .npmrc      wherever they are, even inside a dependency
    credentials    id_ed25519, *.tfstate       among the project's files, and atop an installation
    /etc           a systemd unit              all of it but the parts in `PUBLIC_CONFIG`

Packages ship files such as `cacert.pem` and need them, which is why a credential's name counts for
nothing deep inside a dependency. What is committed is never withheld: the history shows it anyway.
The peer's own secrets, which no flag opens, are in `protected`.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from connector_codex.system.paths import read_plain_file, real

_SETTINGS = (
    *(".env*", ".flaskenv", ".dev.vars", ".netrc", "_netrc", ".git-credentials", ".git/config"),
    *("pip.conf", "pip.ini", ".pypirc", "uv.toml", "auth.toml", "postactivate", "preactivate"),
    *(".condarc", ".mambarc", "conda-meta/state", "activate.d/env_vars.*", ".Renviron"),
    *(".npmrc", "etc/npmrc", "npm/npmrc", ".yarnrc", ".yarnrc.yml", ".bundle/config"),
    *(".cargo/credentials", "credentials.toml", ".m2/settings*.xml", "conf/settings.xml"),
    ".mvn/*settings*.xml",
)
_CREDENTIALS = (
    *("*.env", "*.env.local", "*.tfstate", "*.tfstate.*", "*.tfvars", "*.tfvars.json", "*.tfplan"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "id_*_sk", "*.ppk", "*.ovpn", "*.keytab"),
    *("*.key", "*.pem", "*.p8", "*.p12", "*.pfx", "*.jks", "*.keystore", "*.kdbx"),
    *("*.creds", "*.nk", "*.secret", "*.secrets", "*.token", "token.json", "token.txt"),
    *(".aws/*", ".azure/*", ".ssh/*", ".gnupg/*", ".kube/*", ".secrets/*", ".envs/*"),
    *(
        ".docker/config.json",
        ".dockercfg",
        "kubeconfig",
        "*.kubeconfig",
        "gh/hosts.yml",
        ".config/gcloud/*",
    ),
    *(".pgpass", ".my.cnf", ".htpasswd", ".s3cfg", ".boto", ".terraformrc", "rclone.conf"),
    *(".vault-token", ".vault?pass*", ".sentryclirc", "auth.json", "client_secret*.json"),
    *("credentials", "*credentials.json", "*service?account*.json", "serviceaccount*.json"),
    *("secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml", "local.settings.json"),
)

PUBLIC_CONFIG = (
    *("alternatives", "ld.so.*", "ld-musl-*", "shells", "inputrc", "terminfo"),
    *("nsswitch.conf", "hosts", "host.conf", "gai.conf", "services", "protocols"),
    *("localtime", "timezone", "locale.alias", "mime.types", "*-release", "debian_version"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates", "crypto-policies"),
    *("pki/ca-trust", "pki/java", "pki/tls/certs", "pki/tls/cert.pem", "pki/tls/openssl.cnf"),
    *("java*", "maven/m2.conf", "maven/logging", "m2.conf", "python3*", "perl", "php", "mono"),
    *("dotnet", "ocamlfind.conf", "R/Makeconf", "R/Renviron", "R/ldpaths", "R/repositories"),
    *("fonts", "chromium.d", "ImageMagick-*", "texmf", "groff", "xml", "libreoffice", "gdb"),
    *("matplotlibrc", "papersize", "openssl@*"),
)
"""The parts of a folder of system settings that programs need, and that hold no secret."""
SYSTEM_CONFIG = Path("/etc")

_MORE_CONFIG = (Path("/usr/etc"), Path("/usr/local/etc"))
_SERVICES = ("lib/systemd/system", "lib/systemd/user", "lib/environment.d")
_PRIVATE_KEY = re.compile(r'(^|: *")-----BEGIN [A-Z ]*PRIVATE KEY|^AGE-SECRET-KEY-', re.M)
_AT_THE_TOP = re.compile(r"(\.[^/]+/)?[^/]+")
_TOKEN = re.compile(
    r"https?://([^/\s\"@]+@|[^/\s]+/t/[\w-]{8,}/|[^\s\"?]+\?[^\s\"]*(?i:token|key|sig\w*)=)"
    r"|^\s*(export|setenv|set -g?x) +\w*(TOKEN|SECRET|PASSW|KEY)",
    re.M,
)
_ORIGIN = "direct_url.json"
"""The file that says from which URL a Python package was installed."""
_MAY_HOLD_A_TOKEN = (
    *("activate", "activate.csh", "activate.fish", "activate.d/*", "conda-meta/history", _ORIGIN),
    *(".package-lock.json", ".modules.yaml", ".yarn-integrity"),
)
"""Installers write these. They are withheld only if they have gained a token."""
_DEEP_IN_AN_INSTALLATION = (
    *(f"{lib}python*/site-packages/*-info/{_ORIGIN}" for lib in ("", "lib/")),
    *("src/*/.git/config", "opt/maven/conf/settings.xml", "libexec/conf/settings.xml"),
)
_BLANK = {"settings.xml": "<settings/>", "conda-meta/state": "{}"}
_MAY_BE_A_KEY = ("", ".asc", ".json", ".pem", ".priv", ".private", ".txt")


def _matcher(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Compile patterns for the end of a path. In all but a last `/*`, a star stays in one name."""
    expressions = (
        re.escape(each.removesuffix("*"))
        if each.endswith("/*")
        else re.escape(each).replace(r"\*", "[^/]*").replace(r"\?", "[^/]") + r"\Z"
        for each in patterns
    )
    return re.compile(f"(?:^|/)(?:{'|'.join(expressions)})", re.IGNORECASE)


_IS_SETTINGS, _IS_SECRET = _matcher(_SETTINGS), _matcher(_SETTINGS + _CREDENTIALS)
_IS_INSTALLERS = _matcher(_MAY_HOLD_A_TOKEN)


def is_settings(path: str) -> bool:
    """Whether a file has the name of a tool's settings, where a token is usual."""
    return bool(_IS_SETTINGS.search(path))


def is_secret(path: str) -> bool:
    """Whether a file has the name of such settings, or of a credential."""
    return bool(_IS_SECRET.search(path))


def is_secret_in_installation(path: str, file: str) -> bool:
    """Whether `file` is secret, given its `path` from the top of a dependency or a toolchain."""
    if _IS_INSTALLERS.search(path) and not is_settings(path):
        with suppress(OSError):
            return _holds_a_token(file, os.stat(file).st_ctime_ns)  # noqa: PTH116
    if not (is_secret(path) if _AT_THE_TOP.fullmatch(path) else is_settings(path)):
        return False
    # There a `.pem` file mostly holds trusted certificates, and a folder is a package.
    place = real(Path(file))
    return holds_private_key(place) if path.endswith(".pem") else os.path.isfile(place)  # noqa: PTH113


@lru_cache(4096)
def _holds_a_token(file: str, _changed_at: int) -> bool:
    return bool(_TOKEN.search(read_plain_file(real(Path(file)), 2**24)))


def stand_in_for(file: Path) -> str:
    """What commands read in a hidden file. Maven, conda, poetry and uv fail on an empty one."""
    if file.name == _ORIGIN:
        return re.sub(r'(?<=://)[^/"]*@|/t/[\w-]+|\?[^"]*', "", read_plain_file(file))
    return next((text for end, text in _BLANK.items() if file.match(end)), "")


def holds_private_key(file: Path) -> bool:
    """Whether a file is a private key, although its name does not say so."""
    return file.suffix in _MAY_BE_A_KEY and bool(_PRIVATE_KEY.search(read_plain_file(file, 4096)))


def public_config(folder: Path = SYSTEM_CONFIG) -> list[Path]:
    return [path for pattern in PUBLIC_CONFIG for path in sorted(folder.glob(pattern))]


def private_config(folder: Path, public: list[Path]) -> Iterator[Path]:
    """List all else in a folder of system settings, for where the whole of it is in sight."""
    with suppress(OSError):
        for path in sorted({*folder.iterdir()} - {*public}):
            if any(each.is_relative_to(path) for each in public):
                yield from private_config(path, public)
            elif not path.is_symlink():
                yield path


def in_system_folders() -> Iterator[Path]:
    """List the settings and the definitions of services that lie among the system's programs."""
    for folder in _MORE_CONFIG:
        yield from private_config(folder, public_config(folder))
    yield from (Path(top, name) for top in ("/", "/usr", "/usr/local") for name in _SERVICES)


def in_installation(folder: Path) -> Iterator[Path]:
    """Find the secret files of a toolchain, in the few places where its tools would put them."""
    for inner in ("", "bin/", "conf/", "conda-meta/", "etc/", "etc/conda/activate.d/"):
        with suppress(OSError), os.scandir(folder / inner) as entries:
            for entry in entries:
                if is_secret_in_installation(inner + entry.name, entry.path):
                    yield Path(entry)
    for file in (file for pattern in _DEEP_IN_AN_INSTALLATION for file in folder.glob(pattern)):
        if is_secret_in_installation(str(file), str(file)):
            yield file
    if folder.name in ("versions", "installs", "envs"):
        for pattern in ("*/", "*/envs/*/", "*/[0-9]*/"):
            for version in folder.glob(pattern):
                yield from in_installation(version)
