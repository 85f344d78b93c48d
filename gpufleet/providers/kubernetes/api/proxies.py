"""Chooses the proxy for a server, by the rules of Go, and so of kubectl."""

import ipaddress
import os
from urllib.parse import SplitResult, unquote, urlsplit

import httpcore

from gpufleet.providers.kubernetes.api.kubeconfig import Access
from gpufleet.providers.kubernetes.api.tls import public_tls_context
from gpufleet.sdk import ProviderError, Secret

DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


def choose_proxy(access: Access) -> httpcore.Proxy | None:
    if access.cluster.proxy_url:
        return _parse(access.cluster.proxy_url, "`proxy-url` in the kubeconfig")
    server = urlsplit(access.server)
    name = f"{server.scheme.upper()}_PROXY"
    if not _variable(name) or is_loopback(server.hostname or ""):
        return None
    if any(_exempts(rule, server) for rule in _variable("NO_PROXY").lower().split(",")):
        return None
    return _parse(Secret(_variable(name)), name)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.lower(), "")).strip()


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


def _parse(address: Secret, source: str) -> httpcore.Proxy:
    try:
        parts = urlsplit(address.reveal() if "://" in address.reveal() else f"http://{address.reveal()}")
        port = parts.port or DEFAULT_PORTS[parts.scheme]
        if parts.hostname and parts.scheme in DEFAULT_PORTS:
            login = unquote(parts.username or "").encode(), unquote(parts.password or "").encode()
            url = httpcore.URL(scheme=parts.scheme, host=parts.hostname, port=port, target="/")
            tls = public_tls_context() if parts.scheme == "https" else None
            return httpcore.Proxy(url, auth=login if parts.username else None, ssl_context=tls)
    except (KeyError, ValueError, TypeError):
        pass
    raise ProviderError(
        f"{source} is not a proxy's address", "Write it as http://, https:// or socks5://HOST:PORT."
    )
