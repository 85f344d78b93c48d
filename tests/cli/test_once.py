"""`--once` as a script sees it. The keys, types and exit codes here may be added to, and never changed."""

import csv
import io
import math
import re
from datetime import UTC, datetime
from types import NoneType

import pytest

from gpufleet.errors import ProviderError
from gpufleet.fleet.opening import Options, open_fleet
from gpufleet.model import Node, cards
from gpufleet.secret import MASK, Secret
from gpufleet.views import TABS
from tests.support.plugins import inventory
from tests.support.rows import job, node, offer

TEXT, COUNT, NUMBER, TIME = (str,), (int,), (int, float), (datetime,)


def optional(kinds):
    return (*kinds, NoneType) if isinstance(kinds, tuple) else kinds | {None}


def one_of(words):
    return set(words.split())


def keys(names, kinds):
    return dict.fromkeys(names.split(), kinds)


COUNTS = "gpus gpus_used gpus_free gpus_unavailable gpus_unknown"
CONTRACT = {
    "schema": {1},
    "taken_at": TIME,
    "providers": [
        keys("name type", TEXT)
        | {"status": {"ok", "partial", "stale", "error"}, "error": optional(TEXT), "as_of": optional(TIME)}
    ],
    "totals": keys(f"{COUNTS} gpus_unpriced nodes_uncounted", COUNT) | {"cost_per_hour": NUMBER},
    "nodes": [
        keys("id provider name", TEXT)
        | keys("raw_status reason gpu_model region address", optional(TEXT))
        | keys(COUNTS, optional(COUNT))
        | keys("load cost_per_hour", optional(NUMBER))
        | keys("created_at lease_expires_at", optional(TIME))
        | {
            "status": one_of("starting ready cordoned down stopping stopped terminating unknown"),
            "cost_source": {"billed", "rate", "list", None},
            "slices": [{"name": TEXT, "total": COUNT, "used": optional(COUNT)}],
        }
    ],
    "gpus": [
        {"node": TEXT, "index": COUNT, "model": optional(TEXT), "jobs": [TEXT]}
        | {"state": {"used", "free", "unavailable", "unknown"}}
        | keys("load memory_gib memory_used_gib temperature_c power_w", optional(NUMBER))
    ],
    "jobs": [
        keys("id provider name kind", TEXT)
        | keys("namespace raw_status reason owner", optional(TEXT))
        | keys("gpus cost_per_hour", optional(NUMBER))
        | {
            "status": one_of("queued starting running succeeded failed terminating unknown"),
            "created_at": optional(TIME),
            "replicas": [{"name": TEXT} | keys("node hostname", optional(TEXT))],
        }
    ],
    "offers": [
        keys("provider tier", TEXT)
        | keys("gpu_model region", optional(TEXT))
        | keys("price_per_hour price_per_gpu_hour", optional(NUMBER))
        | {"gpus": COUNT, "available": optional((bool,)), "as_of": optional(TIME)}
        | {"source": {"live", "cache", "bundled"}}
    ],
    "problems": [
        {"kind": one_of("idle pending unhealthy stuck finished stopped lease unconfirmed budget")}
        | keys("subject message", TEXT)
        | {"cost_per_hour": optional(NUMBER)}
    ],
}
ENVELOPE = ["schema", "taken_at", "providers", "totals"]
LISTS = {"nodes": "nodes", "gpus": "gpus", "jobs": "jobs", "prices": "offers", "problems": "problems"}
VIEWS = ["overview", *LISTS]
FORMATS = ["table", "json", "csv", "prometheus"]
DEAD = Node(provider="prod", key="dead", name="dead", status="down", cards=cards(unavailable=4))
UNREACHABLE = ProviderError("It cannot be reached", "Check the VPN.")


def check(value, shape, where="$"):
    if isinstance(shape, dict):
        for key, inner in shape.items():
            check(value[key], inner, f"{where}.{key}")
    elif isinstance(shape, list):
        assert isinstance(value, list), where
        for item in value:
            check(item, shape[0], f"{where}[]")
    elif isinstance(shape, set):
        assert value in shape, where
    elif datetime in shape and value is not None:
        assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", value), where
    else:
        assert type(value) in shape, where


def rows_of(ran):
    return list(csv.DictReader(io.StringIO(ran.out)))


def samples_of(ran):
    """Parsed as strictly as a collector does: each metric is declared once, and no series repeats."""
    assert ran.out.endswith("\n")
    samples, declared = {}, []
    label = r'[a-z_]+="(?:[^"\\\n]|\\["\\n])*"'
    for line in ran.out.splitlines():
        if line.startswith("# TYPE"):
            declared.append(line.split()[2])
        elif not line.startswith("# HELP"):
            series, name, value = re.fullmatch(
                rf"((\w+)(?:\{{{label}(?:,{label})*\}})?) (\S+)", line
            ).groups()
            assert (name, series in samples, math.isfinite(float(value))) == (declared[-1], False, True)
            samples[series] = float(value)
    assert len(set(declared)) == len(declared)
    return {series.removeprefix("gpufleet_"): value for series, value in samples.items()}


def test_json_has_every_key_with_its_type(run):
    document = run("--demo", "--once", "--format", "json").json
    assert list(document)[: len(CONTRACT)] == list(CONTRACT)
    assert all(document[name] for name in LISTS.values())
    check(document, CONTRACT)


def test_ids_are_unique_and_references_and_counts_agree(run):
    document = run("--demo", "--format", "json", "--all").json
    nodes, jobs = ({row["id"] for row in document[name]} for name in ("nodes", "jobs"))
    assert len(nodes | jobs) == len(document["nodes"]) + len(document["jobs"])
    assert all(card["node"] in nodes and set(card["jobs"]) <= jobs for card in document["gpus"])
    assert {replica["node"] for row in document["jobs"] for replica in row["replicas"]} <= {*nodes, None}
    assert {problem["subject"] for problem in document["problems"]} <= nodes | jobs
    assert len(document["gpus"]) == document["totals"]["gpus"]
    for row in (*document["nodes"], document["totals"]):
        total, *parts = (row[key] for key in COUNTS.split())
        assert total == sum(parts)


def test_unknown_is_null_or_an_empty_cell_or_no_sample(run, canned):
    vague = node("vague", cards=None, gpu_model=None)
    odd = node("odd", used=1, free=0, load=float("nan"))
    canned(prod=inventory(vague, odd, jobs=[job("sized", gpus=None), job("half", gpus=0.5)]))
    document = run("--format", "json").json
    check(document, CONTRACT)
    by_name = {row["name"]: row for row in (*document["nodes"], *document["jobs"])}
    assert {by_name["vague"][key] for key in (*COUNTS.split(), "load", "cost_per_hour")} == {None}
    assert (by_name["odd"]["load"], by_name["sized"]["gpus"], by_name["half"]["gpus"]) == (None, None, 0.5)
    assert (document["totals"]["nodes_uncounted"], document["totals"]["gpus_unpriced"]) == (1, 1)
    (row,) = rows_of(run("--format", "csv", "--filter", "vague"))
    assert (row["gpus"], row["cost_per_hour"], row["rented"], row["slices"]) == ("", "", "false", "[]")
    samples = samples_of(run("--format", "prometheus", "--filter", "vague"))
    assert samples['nodes_uncounted{provider="prod",model=""}'] == 1
    assert not [series for series in samples if series.startswith(("gpus", "cost"))]


@pytest.mark.parametrize("view", LISTS)
@pytest.mark.slow
def test_a_view_is_the_same_rows_in_every_format(run, view):
    asked = ("--demo", "--once", "--view", view)
    document = run(*asked, "--format", "json").json
    assert list(document) == [*ENVELOPE, LISTS[view]]
    rows = rows_of(run(*asked, "--format", "csv"))
    assert [list(row) for row in rows] == [list(row) for row in document[LISTS[view]]]
    assert len(run(*asked).out.splitlines()) == 1 + len(rows)
    samples = samples_of(run(*asked, "--format", "prometheus"))
    for metric in ("gpus{provider", *["node_gpus{"] * (view == "nodes")):
        counts = (value for name, value in samples.items() if name.startswith(metric))
        assert sum(counts) == document["totals"]["gpus"]
    for own, metric in (("jobs", "jobs{"), ("prices", "offer_"), ("problems", "problems{")):
        assert any(name.startswith(metric) for name in samples) == (view == own)


def test_without_a_terminal_the_bare_command_prints_the_overview(run):
    assert re.search(r"SIMULATED +\d+ GPUs", run("--demo").out)
    assert set(run("--demo", "--view", "overview", "--format", "json").json) >= set(CONTRACT)


@pytest.mark.parametrize("key", ["owner", "namespace", "provider", "model"])
@pytest.mark.slow
def test_groups_add_up_to_the_fleet(run, key):
    asked = ("--demo", "--once", "--group-by", key, "--format")
    document = run(*asked, "json").json
    assert list(document) == [*ENVELOPE, "groups"]
    names = [group["name"] for group in document["groups"]]
    cost = sum(group["cost_per_hour"] or 0 for group in document["groups"])
    assert cost == pytest.approx(document["totals"]["cost_per_hour"], abs=0.01)
    assert [row["name"] for row in rows_of(run(*asked, "csv"))] == names
    assert len(run(*asked, "table").out.splitlines()) == 1 + len(names)
    assert {f'group_gpus{{{key}="{name}"}}' for name in names} <= set(samples_of(run(*asked, "prometheus")))


def test_json_holds_a_view_and_groups_together(run):
    document = run("--demo", "--view", "jobs", "--group-by", "owner", "--format", "json").json
    assert list(document) == [*ENVELOPE, "jobs", "groups"]


def test_a_filter_narrows_rows_totals_and_check_alike(run, canned):
    canned(prod=inventory(node("fine", cost_per_hour=16.0), DEAD))
    healthy = run("--check", "--format", "json", "--filter", "!dead").json
    assert ([row["name"] for row in healthy["nodes"]], healthy["problems"]) == (["fine"], [])
    assert (healthy["totals"]["gpus"], len(healthy["gpus"])) == (8, 8)
    sick = run("--check", "--format", "json", "--filter", "status:down", expect=4).json
    assert (sick["totals"]["gpus"], sick["totals"]["cost_per_hour"], len(sick["problems"])) == (4, 0, 1)
    assert "provider" in run("--filter", "provder:prod", expect=2).err


def test_all_adds_what_has_no_gpus_to_rows_and_totals(run, canned):
    cpu = node("cpu", cards=(), rented=True, cost_per_hour=0.5)
    canned(prod=inventory(node("gpu", cost_per_hour=16.0), cpu, jobs=[job("web", gpus=0)]))
    for flags, expected in (([], (1, 0, 16)), (["--all"], (2, 1, 16.5))):
        document = run("--format", "json", *flags).json
        assert (
            len(document["nodes"]),
            len(document["jobs"]),
            document["totals"]["cost_per_hour"],
        ) == expected


@pytest.mark.parametrize("format", FORMATS)
def test_check_exits_4_whatever_is_printed(run, canned, format):
    canned(prod=inventory(DEAD))
    for view in (*(["--view", name] for name in VIEWS), ["--group-by", "model"], []):
        ran = run("--once", "--check", "--format", format, *view, expect=4)
        assert re.search("unhealthy|--check found 1 problem", ran.out + ran.err)
    run("--once", "--format", format, expect=0)


@pytest.mark.parametrize("view", [it for it in TABS if it != "timeline"])  # Its gaps pass every filter.
def test_a_filter_that_matches_nothing_says_so(run, canned, view):
    canned(prod=inventory(DEAD))
    ran = run("--once", "--view", view, "--filter", "no-such-thing")
    assert (ran.out, ran.err) == ("", "Nothing here matches the filter /no-such-thing\n")


@pytest.mark.parametrize("view", list(TABS)[1:])
@pytest.mark.slow
def test_every_view_has_the_same_keys_in_json_and_csv(run, view):
    *_, rows = run("--demo", "--view", view, "--format", "json").json.values()
    assert list(rows_of(run("--demo", "--view", view, "--format", "csv"))[0]) == list(rows[0])


def test_groups_are_a_view_like_the_others(run, canned):
    canned(prod=inventory(DEAD))
    assert rows_of(run("--view", "groups", "--format", "csv"))[0]["key"] == "owner"
    by_model = run("--view", "groups", "--group-by", "model", "--format", "csv")
    assert by_model.out == run("--group-by", "model", "--format", "csv").out


def test_a_job_has_its_queue_and_estimated_start_after_the_released_keys(run, canned):
    waiting = job("sft", status="queued", queue="research", starts_at=datetime(2099, 1, 2, tzinfo=UTC))
    canned(prod=inventory(jobs=[waiting, job("other")]))
    (row,) = rows_of(run("--view", "jobs", "--format", "csv", "--filter", "queue:research"))
    assert list(row.items())[-5:-3] == [("queue", "research"), ("starts_at", "2099-01-02T00:00:00Z")]
    jobs = run("--view", "jobs", "--format", "json").json["jobs"]
    assert [(it["queue"], it["starts_at"]) for it in jobs] == [("research", row["starts_at"]), (None, None)]


@pytest.mark.parametrize("format", FORMATS)
def test_a_secret_that_is_a_name_is_masked_in_every_view(run, canned, format):
    name = Secret('h5j1-"8wq4bb7').reveal()
    host = node(name, used=1, holder=name, status="down")
    canned(prod=inventory(host, jobs=[job(name, [host], namespace=name)]))
    printed = "".join(run("--view", view, "--format", format).out for view in TABS)
    assert MASK in printed
    assert "8wq4bb7" not in printed


def test_check_sees_idle_machines_under_any_view(run):
    run("--demo", "--check", "--view", "prices", "--filter", "problem:idle", expect=4)


def test_check_is_silent_for_cron_when_all_is_well_or_snoozed(run, canned):
    canned(prod=inventory(DEAD))
    with open_fleet(Options()) as fleet:
        fleet.snooze((snapshot := fleet.collect(60)).problems[:1], snapshot, 3600)
    ran = run("--once", "--check")
    assert (ran.out, ran.err) == ("", "")
    assert run("--view", "problems", "--format", "json").json["problems"][0]["snoozed_until"]


def test_an_empty_table_is_a_message_and_an_empty_csv_has_its_header(run, canned):
    canned(prod=inventory())
    ran = run("--view", "jobs")
    assert (ran.out, bool(ran.err)) == ("", True)
    assert run("--view", "jobs", "--format", "csv").out.startswith("id,provider,")


@pytest.mark.parametrize(
    ("providers", "checked", "unchecked"),
    [
        ({"prod": inventory(node("a"))}, 0, 0),
        ({"prod": inventory(node("a"), partial="Pods are hidden.")}, 3, 3),
        ({"prod": inventory(node("a")), "cloud": UNREACHABLE}, 3, 3),
        ({"prod": inventory(DEAD), "cloud": UNREACHABLE}, 4, 3),
        ({"prod": UNREACHABLE, "cloud": KeyError("gpus")}, 1, 1),
    ],
)
def test_the_first_exit_code_that_applies(run, canned, providers, checked, unchecked):
    canned(**providers)
    run("--once", "--check", expect=checked)
    ran = run("--once", "--format", "json", expect=unchecked)
    check(ran.json, CONTRACT)
    for provider in ran.json["providers"]:
        assert (provider["status"] == "ok") == (provider["error"] is None)
        assert (provider["error"] or "") in ran.err


@pytest.mark.slow
def test_a_provider_that_never_answers_fails_alone(run, canned):
    canned(prod=inventory(node("a")), slow=lambda deadline: deadline.sleep(600))
    document = run("--format", "json", "--timeout", "2", expect=3).json
    assert [provider["status"] for provider in document["providers"]] == ["ok", "error"]
    samples = samples_of(run("--format", "prometheus", "--timeout", "0.1", "--provider", "slow", expect=1))
    assert samples['provider_up{provider="slow",type="canned"}'] == 0


def test_failing_prices_count_only_when_prices_are_all_that_was_asked_for(run, canned):
    canned(cloud=inventory(), offers={"cloud": [offer("L4", 0.5)]})
    run("--view", "prices")
    canned(offers={"cloud": UNREACHABLE})
    assert "cloud (prices)" in run("--format", "json").err
    offers = run("--view", "prices", "--format", "json", "--provider", "cloud", expect=3).json["offers"]
    assert [(row["source"], row["price_per_hour"]) for row in offers] == [("cache", 0.5)]


def test_with_no_provider_a_script_gets_a_document_and_exit_code_1(run, undiscovered):
    ran = run(expect=1)
    assert ran.out == ""
    assert all(hint in ran.err for hint in ("~/.kube/config", "RUNPOD_API_KEY", "gpufleet init", "--demo"))
    document = run("--format", "json", expect=1).json
    check(document, CONTRACT)
    assert document["providers"] == document["nodes"] == []
    assert rows_of(run("--format", "csv", expect=1)) == []
    assert "bundled" in run("--view", "prices", "--format", "csv").out


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\uff1d1"])
def test_csv_text_is_never_a_formula(run, canned, name):
    canned(prod=inventory(node(name)))
    (row,) = rows_of(run("--format", "csv"))
    assert row["name"].replace(" ", "") == f"'{name.strip()}"


def test_prometheus_escapes_label_values(run, canned):
    canned(prod=inventory(node("a", gpu_model='x"} 1\n\\')))
    assert samples_of(run("--format", "prometheus"))['largest_fit_gpus{model="x\\"} 1 \\\\"}'] == 8


def test_prometheus_has_no_largest_fit_where_unread_cards_could_make_it_larger(run, canned):
    unread = node("a", cards=cards(unknown=8))
    canned(prod=inventory(unread, node("b", free=4), node("c", gpu_model="L4", cards=cards(used=1))))
    fits = {key: value for key, value in samples_of(run("--format", "prometheus")).items() if "fit" in key}
    assert fits == {'largest_fit_gpus{model="L4"}': 0}


def test_what_a_plugin_prints_stays_out_of_the_data(run, canned):
    canned(prod=lambda deadline: print("listing...") or inventory(node("a")))
    ran = run("--format", "json")
    assert (ran.json["totals"]["gpus"], ran.err) == (8, "listing...\n")


@pytest.mark.slow
def test_the_demo_reads_no_real_config_and_keeps_its_state_apart(run, home, monkeypatch):
    broken = home / "broken.yaml"
    broken.write_text("{")
    for name in ("GPUFLEET_CONFIG", "KUBECONFIG"):
        monkeypatch.setenv(name, str(broken))
    monkeypatch.setenv("RUNPOD_API_KEY", "not-a-real-key")
    monkeypatch.setattr("socket.socket", None)
    run("--demo", "down", "scratch-7", "--yes")
    assert {one["type"] for one in run("--demo", "--format", "json").json["providers"]} == {"demo"}
    written = [path for path in home.rglob("*") if path.is_file() and path != broken]
    assert written
    assert all("/gpufleet/demo/" in str(path) for path in written)
