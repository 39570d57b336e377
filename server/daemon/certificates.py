"""The gateway's certificate: one made here under a private authority, or an institution's own."""

import ipaddress
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedslide.common.runtime.errors import InputError

LIFETIME = timedelta(days=20 * 365)
PEM = serialization.Encoding.PEM


class Certificates(NamedTuple):
    authority: bytes
    certificate: bytes
    key: bytes


def make_certificates(host: str) -> Certificates:
    """The authority's key is thrown away, so it can never vouch for anything else."""
    authority_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def draft(name: str, subject: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        now = datetime.now(UTC)
        return (
            x509.CertificateBuilder()
            .subject_name(_name(name))
            .issuer_name(_name("fedslide authority"))
            .public_key(subject.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=2))
            .not_valid_after(now + LIFETIME)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(subject.public_key()), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), critical=False
            )
            .add_extension(x509.BasicConstraints(ca=subject is authority_key, path_length=None), critical=True)
        )

    signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    authority = draft("fedslide authority", authority_key).add_extension(signs_certificates, critical=True)
    server = (
        draft("fedslide coordinator", key)
        .add_extension(
            x509.SubjectAlternativeName(list(map(_alternative, dict.fromkeys([host, "127.0.0.1"])))), critical=False
        )
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    return Certificates(
        authority.sign(authority_key, hashes.SHA256()).public_bytes(PEM),
        server.sign(authority_key, hashes.SHA256()).public_bytes(PEM),
        key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _alternative(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def read_certificates(host: str, authority: Path, certificate: Path, key: Path) -> Certificates:
    """An institution's files, after a handshake in memory has shown that a site would accept them."""
    try:
        # Only the certificates go into the invitation, whatever else their file holds.
        trusted = b"".join(found.public_bytes(PEM) for found in x509.load_pem_x509_certificates(authority.read_bytes()))
        serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        serving.load_cert_chain(certificate, key, password="")
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        client = ssl.create_default_context(cadata=trusted.decode()).wrap_bio(back, there, server_hostname=host)
        server = serving.wrap_bio(there, back, server_side=True)
        for side in (client, server) * 2:
            with suppress(ssl.SSLWantReadError):
                side.do_handshake()
        client.do_handshake()
        return Certificates(trusted, certificate.read_bytes(), key.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Sites would not accept {certificate}: {error}. It must be valid for {host} and descend from {authority}, "
            f"and {key} must be its key, without a password. All three are PEM files."
        ) from None
