"""Keys and certificates for tests."""

import contextlib

import kvrelay
from harness.processes import output_of

PEER_NAME = "kvrelay.test"
ADA, ADAS_OTHER, BOB, WORKERS = (name.ljust(16, "-") for name in ("ada", "ada2", "bob", "workers"))


class Authority:
    """A certificate authority, and a certificate that it has signed for PEER_NAME."""

    def __init__(self, folder):
        self.folder = folder
        self.ca, self.cert, self.key = (folder / name for name in ("ca.pem", "cert.pem", "key.pem"))
        ca_key = folder / "ca.key"
        create = ["openssl", "req", "-x509", "-nodes", "-newkey", "ec"]
        create += ["-pkeyopt", "ec_paramgen_curve:P-256"]
        signed = ["-CA", self.ca, "-CAkey", ca_key, "-addext", f"subjectAltName=DNS:{PEER_NAME}"]
        signed += ["-addext", "basicConstraints=CA:FALSE"]
        output_of(*create, "-subj", f"/CN={folder.name}", "-keyout", ca_key, "-out", self.ca)
        output_of(*create, "-subj", "/CN=worker", "-keyout", self.key, "-out", self.cert, *signed)

    def flags(self, ca_flag="--tls-client-ca"):
        identity = ("--tls-cert", self.cert, "--tls-key", self.key)
        return *identity, ca_flag, self.ca, "--tls-peer-name", PEER_NAME

    def tls(self):
        return kvrelay.Tls(self.ca, self.cert, self.key, PEER_NAME)


def admits(worker, **options):
    """Whether the worker serves a client that has these options."""
    with worker.client(retry_timeout=0, **options) as client:
        with contextlib.suppress(kvrelay.UnavailableError, kvrelay.UnauthenticatedError):
            return bool(client.model_info())
        return False
