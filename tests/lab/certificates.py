"""A throw-away certificate authority."""

import ipaddress
import secrets
import ssl
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

PEM = serialization.Encoding.PEM
OTHER_KEY_USES = (
    "digital_signature",
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "crl_sign",
    "encipher_only",
    "decipher_only",
)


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
        extensions = [
            x509.BasicConstraints(ca=True, path_length=None),
            x509.KeyUsage(**dict.fromkeys(OTHER_KEY_USES, False), key_cert_sign=True),
            x509.SubjectKeyIdentifier.from_public_key(self._key.public_key()),
        ]
        self.certificate = self._sign(self._name, self._key, extensions)

    def for_server(self, *hosts, names_issuer_key=True):
        """Old clusters' certificates do not name it, and Python 3.13 refuses those by default."""
        extensions = [x509.SubjectAlternativeName([_host(host) for host in hosts])]
        if names_issuer_key:
            extensions.append(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()))
        return self._issue(_name("lab server"), extensions)

    def for_user(self, name, *groups):
        return self._issue(_name(name, *groups), [x509.ExtendedKeyUsage([x509.OID_CLIENT_AUTH])])

    def client_tls(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=self.certificate.decode())
        return context

    def _issue(self, subject, extensions):
        key = ec.generate_private_key(ec.SECP256R1())
        unlocked = serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        return KeyPair(self._sign(subject, key, extensions), key.private_bytes(PEM, *unlocked))

    def _sign(self, subject, key, extensions):
        now = datetime.now(UTC)
        draft = (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=30))
        )
        for extension in extensions:
            draft = draft.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return draft.sign(self._key, hashes.SHA256()).public_bytes(PEM)


def _name(common_name, *organisations):
    parts = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, name) for name in organisations]
    return x509.Name([*parts, x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host(host):
    return x509.IPAddress(ipaddress.ip_address(host)) if host[0].isdigit() else x509.DNSName(host)
