"""Chooses the proxy for a server."""

import ipaddress
import os
import ssl
from urllib.parse import SplitResult, unquote, urlsplit

import httpcore

from gpufleet.sdk.http.errors import NotSent
from gpufleet.secret import Secret

DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


def environment_proxy(server: SplitResult, *, go_rules: bool) -> httpcore.Proxy | None:
    """Go, and so kubectl, prefers upper-case variables, ignores ALL_PROXY and never proxies loopback."""
    if go_rules:
        names = () if is_loopback(server.hostname or "") else (f"{server.scheme}_proxy", "no_proxy")
        found = {name[:-6]: os.environ.get(name.upper()) or os.environ.get(name, "") for name in names}
    else:
        from urllib.request import getproxies

        found = getproxies()
    kind = next((kind for kind in (server.scheme, "all") if found.get(kind, "").strip()), None)
    if kind is None or any(_exempts(rule, server) for rule in found.get("no", "").lower().split(",")):
        return None
    return parse_proxy(Secret(found[kind].strip()), f"{kind.upper()}_PROXY")


def parse_proxy(address: Secret, source: str) -> httpcore.Proxy:
    try:
        parts = urlsplit(address.reveal() if "://" in address.reveal() else f"http://{address.reveal()}")
        port = parts.port or DEFAULT_PORTS[parts.scheme]
        if parts.hostname and parts.scheme in DEFAULT_PORTS:
            login = unquote(parts.username or "").encode(), unquote(parts.password or "").encode()
            url = httpcore.URL(scheme=parts.scheme, host=parts.hostname, port=port, target="/")
            tls = _proxy_tls() if parts.scheme == "https" else None
            return httpcore.Proxy(url, auth=login if parts.username else None, ssl_context=tls)
    except (KeyError, ValueError, TypeError):
        pass
    raise NotSent(
        f"{source} is not a proxy's address", "Write it as http://, https:// or socks5://HOST:PORT."
    )


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _exempts(rule: str, server: SplitResult) -> bool:
    """A rule is `*`, an address, a network, or a domain; `.domain` means only what lies below it."""
    rule, host = rule.strip(), server.hostname or ""
    if rule.count(":") == 1 or "]:" in rule:
        rule, _, port = rule.rpartition(":")
        if port != str(server.port or DEFAULT_PORTS[server.scheme]):
            return False
    if rule in ("", "*"):
        return rule == "*"
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(rule.strip("[]"), strict=False)
    except ValueError:
        domain = rule.removeprefix("*")
        return host.endswith(domain) if domain.startswith(".") else f".{host}".endswith(f".{domain}")


def _proxy_tls() -> ssl.SSLContext:
    """Any trusted certificate is an anchor. Strict mode is off: it refuses many in-house authorities."""
    context = httpcore.default_ssl_context()
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN | ssl.VERIFY_X509_TRUSTED_FIRST
    context.hostname_checks_common_name = False
    return context
