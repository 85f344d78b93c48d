import sys
from pathlib import Path

import pytest

from gpufleet.config import Config
from gpufleet.documents import Source, parse_yaml
from gpufleet.errors import Rejected, UsageError
from gpufleet.model import OWNED_TIER, Offer, ProviderState, Task
from gpufleet.tasks.policy import Policy, apply_policy, load_policy
from gpufleet.tasks.request import Overrides, build_request, parse_request

HOOKS = """
from msgspec.structs import replace
from gpufleet.errors import Rejected

def label(task):
    return replace(task, labels={**task.labels, "team": "nlp"})

def in_place(task):
    task.env["NCCL_DEBUG"] = "WARN"

def no_t4(task):
    if task.gpu_model == "T4":
        raise Rejected("T4s are too slow", "Ask for an L4.")

def crash_on_t4(task):
    if task.gpu_model == "T4":
        raise KeyError("team")

def greedy(task):
    return replace(task, gpus=64)

def append(task):
    return replace(task, name=task.name + "-x")

def verdict(task):
    return False
"""


@pytest.fixture
def installed_hooks(tmp_path, monkeypatch):
    """A real installed package, whose entry points are the functions above and one that does not exist."""
    (tmp_path / "team_hooks.py").write_text(HOOKS)
    metadata = tmp_path / "team_hooks-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: team-hooks\nVersion: 1\n")
    names = ["label", "in_place", "no_t4", "crash_on_t4", "greedy", "append", "verdict", "absent"]
    entries = "".join(f"{name} = team_hooks:{name}\n" for name in names)
    (metadata / "entry_points.txt").write_text(f"[gpufleet.policies]\n{entries}")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("team_hooks", None)


def policy(text):
    return load_policy(Config(policy=parse_yaml(text, Source("config.yaml", Path()))))


def ask(**flags):
    return build_request(None, Overrides(**flags))


def test_with_no_policy_a_request_is_unchanged():
    assert load_policy(Config()) == Policy()
    assert apply_policy(ask(gpus="H100:8"), Policy()) == ask(gpus="H100:8")


def test_defaults_fill_only_what_is_unset_and_are_listed_once():
    rules = policy(
        "{default_lease: 8h, default_queue: main, default_priority_class: low, require_lease: true}"
    )
    applied = apply_policy(ask(gpus="L4,T4"), rules)
    assert {(t.lease_seconds, t.queue, t.priority_class) for t in applied.tasks} == {(28_800, "main", "low")}
    assert applied.changes == (
        "lease set to 8h by policy.default_lease",
        "queue set to main by policy.default_queue",
        "priority class set to low by policy.default_priority_class",
    )
    assert apply_policy(ask(lease="1h"), rules).tasks[0].lease_seconds == 3600


def test_the_longest_lease_is_also_the_default():
    assert apply_policy(ask(), policy("max_lease: 1d")).tasks[0].lease_seconds == 86_400


def test_a_price_cap_is_lowered_but_never_raised():
    assert apply_policy(ask(max_price="50"), policy("max_price: $10")).max_price == 10
    assert apply_policy(ask(max_price="5"), policy("max_price: $10")).max_price == 5


def test_alternatives_that_are_not_allowed_are_dropped_and_the_order_kept():
    applied = apply_policy(ask(gpus="[A100-80GB, T4, H100]"), policy("allowed_gpus: [h100-sxm, A100-SXM]"))
    assert ([task.gpu_model for task in applied.tasks], applied.ordered) == (["A100-80GB", "H100"], True)
    assert applied.changes == ("dropped T4:1: T4 is not in policy.allowed_gpus (h100-sxm, A100-SXM)",)


@pytest.mark.parametrize(
    ("rules", "task", "message"),
    [
        ("allowed_gpus: [A100]", "resources: {gpus: A10}", "A10 is not in policy.allowed_gpus"),
        ("max_gpus: 8", "{resources: {gpus: 8}, num_nodes: 2}", "16 GPUs in all is over policy.max_gpus"),
        ("require_lease: true", "run: a", "policy.require_lease asks for a lease"),
        ("{require_lease: true, max_lease: 1d}", "run: a", "--lease 1d"),
        ("max_lease: 1d", "config: {gpufleet: {lease: 25h}}", "1d1h is over policy.max_lease"),
        ("allowed_priority_classes: [low]", "resources: {priority_class: high}", "allowed_priority_classes"),
    ],
)
def test_a_rejection_names_its_rule(rules, task, message):
    with pytest.raises(Rejected, match=message):
        apply_policy(parse_request(task, Overrides()), policy(rules))


@pytest.mark.parametrize(
    ("rules", "offer", "objection"),
    [
        ("{}", {"price_per_hour": None}, None),
        ("allowed_providers: [PROD]", {}, None),
        ("allowed_providers: [k8s]", {}, None),
        ("allowed_providers: [runpod]", {}, "prod is not in policy.allowed_providers (runpod)"),
        ("allowed_providers: []", {}, "prod is not in policy.allowed_providers (none)"),
        ("allowed_gpus: [H100]", {}, None),
        ("allowed_gpus: [H100-PCIe]", {}, "H100-SXM is not in policy.allowed_gpus (H100-PCIe)"),
        ("allowed_gpus: [H100]", {"gpu_model": None}, "an unknown GPU is not in policy.allowed_gpus (H100)"),
        ("max_gpus: 4", {}, "16 GPUs in all is over policy.max_gpus (4)"),
        ("max_gpus: 4", {"tier": OWNED_TIER}, None),
        ("max_price: 60", {}, None),
        ("max_price: 59", {}, "$60.00/h is over policy.max_price ($59.00/h)"),
        ("max_price: 0", {"tier": OWNED_TIER}, None),
        (
            "max_price: 9",
            {"price_per_hour": None},
            "its price is unknown, so it may be over policy.max_price ($9.00/h)",
        ),
    ],
)
def test_an_offer_is_judged_on_the_whole_launch(rules, offer, objection):
    offer = Offer(
        **{"provider": "prod", "key": "k", "gpu_model": "H100-SXM", "gpus": 8, "price_per_hour": 30} | offer
    )
    provider = ProviderState(name="prod", type="kubernetes", aliases=("k8s",), status="ok")
    assert policy(rules).objection(Task(name="a", gpus=2, nodes=2), offer, provider) == objection


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("max_gpu: 8", "config.yaml:1: unknown key `max_gpu`. Did you mean `max_gpus`"),
        ("max_lease: 1h\ndefault_lease: 2h", "config.yaml:2: `default_lease` is longer"),
        (
            "allowed_priority_classes: [a]\ndefault_priority_class: b",
            "config.yaml:2: `default_priority_class`",
        ),
    ],
)
def test_a_mistake_in_the_policy_gets_its_line(rules, message):
    with pytest.raises(UsageError, match=message):
        policy(rules)


def test_hooks_change_a_copy_and_applying_twice_equals_applying_once(installed_hooks):
    rules = policy("{hooks: [label, in_place, no_t4], default_lease: 1h, max_price: 1}")
    asked = ask(gpus="L4,T4", max_price="2")
    applied = apply_policy(asked, rules)
    assert [(task.labels, task.env) for task in applied.tasks] == [({"team": "nlp"}, {"NCCL_DEBUG": "WARN"})]
    assert "env NCCL_DEBUG changed by the policy hook `in_place`" in applied.changes
    assert asked == ask(gpus="L4,T4", max_price="2")
    assert apply_policy(applied, rules) == applied


@pytest.mark.parametrize(
    ("hook", "gpus", "message"),
    [
        ("no_t4", "T4", r"T4s are too slow \(the policy hook `no_t4`\)\. Ask for an L4\."),
        ("greedy", "L4", "64 GPUs in all is over policy.max_gpus"),
        ("crash_on_t4", "L4,T4", "`crash_on_t4` failed: KeyError: 'team'"),
        ("lable", "L4", "`lable` is not installed. Did you mean `label`"),
        ("absent", "L4", "`absent` cannot be loaded: AttributeError"),
        ("append", "L4", "changes the task again each time"),
        ("verdict", "L4", "returned bool, not a Task or None"),
    ],
)
def test_a_hook_that_refuses_or_fails_blocks_the_launch(installed_hooks, hook, gpus, message):
    with pytest.raises(Rejected, match=message):
        apply_policy(ask(gpus=gpus), policy(f"{{hooks: [{hook}], max_gpus: 8}}"))
