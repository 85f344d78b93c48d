"""A throw-away certificate authority. As on old clusters, its certificates have no key identifiers."""

import ipaddress
import secrets
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

PEM = serialization.Encoding.PEM


class KeyPair(NamedTuple):
    certificate: bytes
    key: bytes

    def save(self, folder, stem):
        paths = folder / f"{stem}.crt", folder / f"{stem}.key"
        for path, content in zip(paths, self, strict=True):
            path.write_bytes(content)
        return paths


class Authority:
    def __init__(self):
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name(f"lab authority {secrets.token_hex(4)}")
        self.certificate = self._sign(self._name, self._key, x509.BasicConstraints(ca=True, path_length=None))

    def for_server(self, *hosts):
        return self._issue(_name("lab server"), x509.SubjectAlternativeName([_host(host) for host in hosts]))

    def for_user(self, name, *groups):
        return self._issue(
            _name(name, *groups), x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.CLIENT_AUTH])
        )

    def _issue(self, subject, extension):
        key = ec.generate_private_key(ec.SECP256R1())
        unlocked = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        return KeyPair(self._sign(subject, key, extension), key.private_bytes(PEM, *unlocked))

    def _sign(self, subject, key, extension):
        now = datetime.now(UTC)
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=30))
            .add_extension(extension, critical=False)
            .sign(self._key, hashes.SHA256())
            .public_bytes(PEM)
        )


def _name(common_name, *organisations):
    parts = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, name) for name in organisations]
    return x509.Name([*parts, x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host(host):
    return x509.IPAddress(ipaddress.ip_address(host)) if host[0].isdigit() else x509.DNSName(host)
