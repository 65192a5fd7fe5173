"""A client's TLS settings as gRPC's credentials."""

import os
import ssl
from pathlib import Path

import grpc

File = str | os.PathLike[str]


def read_credentials(
    tls: bool | grpc.ChannelCredentials | None, ca_file: File | None, cert_file: File | None, key_file: File | None
) -> grpc.ChannelCredentials | None:
    """None for plain text. grpcio would report a bad file only as a connection that fails, so each is tried here."""
    if not isinstance(tls, bool | grpc.ChannelCredentials | None):
        raise TypeError(f"tls is of type {type(tls).__name__}, but must be a bool or grpc.ChannelCredentials")
    has_files = any(file is not None for file in (ca_file, cert_file, key_file))
    if has_files and tls not in (None, True):
        raise ValueError("ca_file, cert_file and key_file need tls to be True or unset")
    if isinstance(tls, grpc.ChannelCredentials):
        return tls
    if not (tls or has_files):
        return None
    if (cert_file is None) != (key_file is None):
        raise ValueError("cert_file and key_file must be given together")

    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if ca_file is not None:
            trial.load_verify_locations(ca_file)
    except OSError as error:
        raise ValueError(f"ca_file is {str(ca_file)!r}, but must be a PEM file of certificates: {error}") from None
    try:
        if cert_file is not None:
            trial.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        files = f"cert_file and key_file are {str(cert_file)!r} and {str(key_file)!r}"
        raise ValueError(f"{files}, but must be a PEM certificate and its unencrypted key: {error}") from None
    # Left to itself grpcio trusts the roots in its wheel, and not those that were added to the system.
    roots = ca_file or ssl.get_default_verify_paths().cafile
    return grpc.ssl_channel_credentials(*(Path(f).read_bytes() if f else None for f in (roots, key_file, cert_file)))
