from urllib.parse import urlsplit

import pytest

from gpufleet.sdk.http.proxies import environment_proxy


@pytest.mark.parametrize("go_rules", [False, True])
@pytest.mark.parametrize(
    ("host", "rules", "direct"),
    [
        ("api.corp.invalid", "", False),
        ("api.corp.invalid", "*", True),
        ("api.corp.invalid", "other.invalid, CORP.invalid", True),
        ("api.corp.invalid", "*.corp.invalid", True),
        ("corp.invalid", ".corp.invalid", False),
        ("notcorp.invalid", "corp.invalid", False),
        ("corp.invalid:6443", "corp.invalid:6443", True),
        ("corp.invalid", "corp.invalid:6443", False),
        ("192.0.2.7:6443", "192.0.2.0/24", True),
        ("192.0.2.7:6443", "192.0.2.8", False),
        ("[2001:db8::7]:6443", "2001:db8::/32", True),
    ],
)
def test_no_proxy_takes_domains_ports_and_networks(monkeypatch, host, rules, direct, go_rules):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", rules)
    assert (environment_proxy(urlsplit(f"https://{host}"), go_rules=go_rules) is None) == direct


@pytest.mark.parametrize(("variable", "host"), [("ALL_PROXY", "corp.invalid"), ("https_proxy", "localhost")])
def test_go_ignores_all_proxy_and_never_proxies_loopback(monkeypatch, variable, host):
    monkeypatch.setenv(variable, "proxy.invalid:3128")
    server = urlsplit(f"https://{host}")
    assert environment_proxy(server, go_rules=False).url.port == 3128
    assert environment_proxy(server, go_rules=True) is None
