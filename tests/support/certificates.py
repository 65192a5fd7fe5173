"""Certificates for tests, made by the `openssl` program."""

from pathlib import Path
from typing import NamedTuple

from baton.settings import ClusterSettings
from tests.support.membership import SECRET
from tests.support.programs import run

NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")


class Issued(NamedTuple):
    cert: str
    key: str
    ca: str

    @property
    def front(self):
        return {"ssl_certfile": self.cert, "ssl_keyfile": self.key}

    @property
    def cluster(self):
        return ClusterSettings(SECRET, None, *self)


class Authority:
    def __init__(self, folder, name="authority"):
        self._folder, self.cert, self._key = folder, str(folder / f"{name}.crt"), folder / f"{name}.key"
        run("openssl", "req", "-x509", *NEW_KEY, "-subj", f"/CN={name}", "-keyout", self._key, "-out", self.cert)

    def issue(self, name, names="DNS:baton-cluster", days=1, uses="serverAuth,clientAuth", new_key=NEW_KEY):
        """A certificate of 0 days has expired."""
        cert, key, request, extensions = (f"{self._folder / name}.{kind}" for kind in ("crt", "key", "csr", "ext"))
        Path(extensions).write_text(f"subjectAltName={names}\nextendedKeyUsage={uses}\n")
        run("openssl", "req", *new_key, "-subj", f"/CN={name}", "-keyout", key, "-out", request)
        signer = ("-CA", self.cert, "-CAkey", self._key, "-extfile", extensions)
        run("openssl", "x509", "-req", "-in", request, *signer, "-days", days, "-out", cert)
        return Issued(cert, key, self.cert)
