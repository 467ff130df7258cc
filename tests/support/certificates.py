"""Certificates from an authority of the test's own."""

import subprocess


def certify(folder):
    """A certificate and its key, from an authority that lasts as long as the folder."""

    def make(name, more):
        request = (
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
            f"-subj /CN={name} -out {name}.pem {more}"
        )
        subprocess.run(["openssl", *request.split()], cwd=folder, check=True, capture_output=True)

    if not (folder / "ca.pem").exists():
        make("ca", "-keyout ca.key")
    make("cert", "-keyout key.pem -CA ca.pem -CAkey ca.key -addext subjectAltName=DNS:localhost")
    return folder / "cert.pem", folder / "key.pem"
