import pytest

from gpufleet.errors import ProviderError, UsageError
from gpufleet.providers.ssh import SshSettings
from gpufleet.providers.ssh.hosts import resolve


@pytest.mark.parametrize(
    ("entries", "names"),
    [
        (["gpu-[08-10]"], ["gpu-08", "gpu-09", "gpu-10"]),
        (["r[1-2]n[9-10]"], ["r1n9", "r1n10", "r2n9", "r2n10"]),
        (["me@a[1, 3-4]", "me@a1", "!a3"], ["me@a1", "me@a4"]),
        (["192.0.2.[1-2]", "2001:db8::1"], ["192.0.2.1", "192.0.2.2", "2001:db8::1"]),
    ],
)
def test_ranges_expand_in_order_without_repeats(entries, names):
    assert resolve(entries, None).names == names


@pytest.mark.parametrize(
    "entry", ["-oProxyCommand=x", "a b", "a;b", "$(x)", "a\nb", "", "a[3-1]", "a[x]", "a[1", "a[1-999999999]"]
)
def test_what_is_no_host_name_is_refused_with_the_config(entry):
    with pytest.raises(UsageError, match="hosts: "):
        SshSettings(hosts=(entry,))


def test_patterns_match_host_lines_through_includes(home):
    folder = home / ".ssh/conf.d"
    folder.mkdir(parents=True)
    (home / ".ssh/config").write_text(
        "Include conf.d/* absent\nHost gpu-1 gpu-* !gpu-9 # gpu-8\n HostName gpu-7\n"
    )
    (folder / "lab").write_bytes(b'\xef\xbb\xbfhost="gpu-2" db\r\nInclude ~/.ssh/config\r\nHost "gpu-6\r\n')
    assert resolve(["me@gpu-?", "tpu-*"], None) == (["me@gpu-2", "me@gpu-1"], ["tpu-*"])


def test_no_host_at_all_and_a_missing_config_are_errors(tmp_path):
    with pytest.raises(ProviderError, match="leaves no host"):
        resolve(["gpu-*"], None)
    with pytest.raises(ProviderError, match="cannot read"):
        resolve(["gpu-01"], tmp_path / "absent")
    with pytest.raises(UsageError, match="empty"):
        SshSettings(hosts=())
