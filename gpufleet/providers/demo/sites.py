"""What each site holds when the demo opens, and what the clouds rent out. The prices are made up."""

from typing import Any, NamedTuple

from gpufleet.providers.demo.world import (
    CPUS_PER_GPU,
    MEMORY_GIB_PER_GPU,
    Activity,
    Machine,
    Placement,
    RecurringJob,
    Run,
    World,
    memory_gib,
    moment,
)
from gpufleet.sdk import Offer

MINUTE, HOUR, DAY = 60, 3600, 86_400
ALL = range(8)

RESTOCK_SECONDS = 90


class _Builder:
    """Builds a world whose times are given as ages."""

    def __init__(self, now: float, kind: str = "Job") -> None:
        self.now = now
        self.world = World(changed_at=now, machines=[], runs=[])
        self._kind = kind

    def machine(self, name: str, model: str, gpus: int, age: float, **more: Any) -> None:
        machine = Machine(key=name, name=name, model=model, gpus=gpus, created_at=self.now - age, **more)
        self.world.machines.append(machine)

    def run(
        self, name: str, owner: str, activity: Activity, age: float, on: dict[str, range], **more: Any
    ) -> None:
        """With no machines in `on`, it is queued."""
        fields = {"key": name, "kind": self._kind, "created_at": self.now - age, **more}
        if placements := tuple(Placement(machine, tuple(cards)) for machine, cards in on.items()):
            fields |= {"gpus": len(placements[0].cards), "replicas": len(placements)}
            fields |= {"created_at": self.now - age - 20, "started_at": self.now - age}
        run = Run(name=name, owner=owner, activity=activity, placements=placements, **fields)
        self.world.runs.append(run)

    def recurring(self, name: str, owner: str, machine: str, cards: range, **timing: int) -> None:
        placement = Placement(machine, tuple(cards))
        self.world.recurring.append(RecurringJob(name=name, owner=owner, placement=placement, **timing))


def prod(now: float) -> World:
    """19 H100s are free, but no more than 5 together, so a job that needs 8 waits."""
    site = _Builder(now)
    faults: dict[int, dict[str, Any]] = {11: {"faulty_card": 7}, 12: {"down_since": now - 47 * MINUTE}}
    for n in range(1, 13):
        site.machine(f"h100-{n:02}", "H100-SXM", 8, 41 * DAY, price=16.8, region="dc-1", **faults.get(n, {}))
    for n in range(1, 5):
        site.machine(f"l40s-{n:02}", "L40S", 4, 112 * DAY, price=3.0, region="dc-1")

    four_nodes = {f"h100-{n:02}": ALL for n in range(1, 5)}
    site.run("pretrain-34b", "pretraining", "train", 61 * HOUR, four_nodes, kind="PyTorchJob", straggler=2)
    site.run("eval-suite", "evals", "batch", 52 * MINUTE, {"h100-05": range(3)})
    site.run("reward-model", "alignment", "train", 7 * HOUR, {"h100-06": range(4)})
    lease = now + 9 * MINUTE
    site.run("distill-8b", "speech", "train", 231 * MINUTE, {"h100-07": range(4)}, lease_expires_at=lease)
    site.run("video-vae", "vision", "train", 19 * HOUR, {"h100-08": range(5)})
    site.run("rl-rollouts", "alignment", "batch", 5 * HOUR, {"h100-09": range(6)}, kind="RayJob")
    site.run("diffusion-xl", "vision", "train", 30 * HOUR, {"h100-10": range(7)})
    site.run("chat-70b", "serving", "serve", 9 * DAY, {"h100-11": range(7)}, kind="Deployment")
    three_nodes = {f"l40s-{n:02}": range(3) for n in range(1, 4)}
    site.run("embed-api", "serving", "serve", 23 * DAY, three_nodes, kind="Deployment")
    site.recurring("transcribe", "speech", "l40s-04", range(2), period=170, duration=120)
    site.run("sft-70b", "alignment", "train", 38 * MINUTE, {}, gpus=8, model="H100")
    return site.world


def research(now: float) -> World:
    """Short jobs come and go, one crashes over and over, and one node is cut into MIG slices."""
    site = _Builder(now)
    for n in range(1, 5):
        site.machine(f"a100-{n:02}", "A100-80GB-SXM", 8, 203 * DAY, price=8.8, region="dc-2")
    site.machine("a100-mig", "A100-80GB-SXM", 4, 203 * DAY, price=4.4, region="dc-2", sliced=True)
    site.machine("a100-spare", "A100-80GB-SXM", 4, 203 * DAY, price=4.4, region="dc-2", cordoned=True)
    site.machine("mi300x-01", "MI300X", 8, 16 * DAY, price=14.4, region="dc-2")

    site.run("protein-fold", "biology", "train", 26 * HOUR, {"a100-01": ALL, "a100-02": ALL}, kind="JobSet")
    site.run("asr-conformer", "speech", "train", 11 * HOUR, {"a100-03": range(4)})
    site.run("depth-net", "vision", "crash", 34 * MINUTE, {"a100-04": range(2)})
    site.run("moe-kernels", "pretraining", "train", 3 * HOUR, {"mi300x-01": range(6)})
    site.run("notebooks", "biology", "serve", 6 * DAY, {"a100-mig": range(1)}, kind="StatefulSet", slices=5)
    site.run("ci-tests", "evals", "batch", 14 * MINUTE, {"a100-mig": range(1, 2)}, slices=3)
    site.recurring("lr-sweep", "pretraining", "a100-03", range(4, 8), period=110, duration=80)
    site.recurring("ablation", "evals", "a100-04", range(2, 5), period=260, duration=200)
    return site.world


def hpc(now: float) -> World:
    """A university's Slurm: an array, a job that waits its turn, and one that is held."""
    site = _Builder(now)
    for n in range(1, 4):
        site.machine(f"gn{n:02}", "A40", 4, 400 * DAY, partition="gpu")
    for n in range(1, 3):
        site.machine(f"gh{n:02}", "GH200", 4, 90 * DAY, partition="grace")

    site.run(
        "galaxy-survey", "astronomy", "batch", 3 * HOUR, {"gn01": range(1)}, queue="gpu", tasks_waiting=57
    )
    array = site.world.runs[-1]
    array.placements = tuple(Placement(node, (card,)) for node in ("gn01", "gn02") for card in range(3))
    array.replicas = len(array.placements)
    both: dict[str, Any] = {"on": {"gh01": range(4), "gh02": range(4)}, "queue": "grace"}
    site.run("climate-emulator", "climate", "train", 10 * HOUR, lease_expires_at=now + 2 * HOUR, **both)
    site.run(
        "ocean-model", "climate", "train", 4 * HOUR, {}, gpus=4, replicas=2, model="GH200", queue="grace"
    )
    site.run(
        "thesis-rerun", "astronomy", "train", HOUR, {}, gpus=1, queue="gpu", held_for="its owner holds it"
    )
    return site.world


def cirrus(now: float) -> World:
    """Someone forgot an 8xH100, and another machine has outlived its job."""
    site = _Builder(now, kind="Process")
    rented: dict[str, Any] = {"rented": True, "region": "us-east"}
    site.machine("scratch-7", "H100-SXM", 8, 50 * HOUR, price=27.2, owner="vision", **rented)
    site.machine("long-context", "B200", 8, 14 * HOUR, price=41.6, owner="pretraining", **rented)
    site.machine("tokenize", "A100-80GB-SXM", 4, 5 * HOUR, price=6.8, owner="speech", **rented)

    # Its training ended nine hours ago; only the notebook server is left.
    site.run("jupyter", "vision", "idle", 9 * HOUR + 12 * MINUTE, {"scratch-7": ALL})
    site.run("rope-128k", "pretraining", "train", 13 * HOUR, {"long-context": ALL})
    site.run("audio-tokens", "speech", "batch", 290 * MINUTE, {"tokenize": range(4)}, duration=185 * MINUTE)
    return site.world


def podbay(now: float) -> World:
    site = _Builder(now, kind="Container")
    rented: dict[str, Any] = {"rented": True, "region": "eu-north"}
    site.machine("lora-tuner", "H200", 2, 3 * HOUR, price=7.5, owner="alignment", **rented)
    site.machine("preview-api", "L4", 1, 6 * DAY, price=0.45, owner="serving", **rented)
    stopped = now - 12 * DAY
    site.machine(
        "old-render", "RTX-4090", 1, 19 * DAY, price=0.6, owner="vision", stopped_at=stopped, **rented
    )

    site.run("lora-support", "alignment", "train", 170 * MINUTE, {"lora-tuner": range(2)})
    site.run("preview", "serving", "serve", 6 * DAY - HOUR, {"preview-api": range(1)})
    return site.world


def lab(now: float) -> World:
    """Desk machines that nobody has put a price on."""
    site = _Builder(now, kind="Process")
    site.machine("bench-1", "RTX-4090", 4, 88 * DAY)
    site.machine("bench-2", "RTX-4090", 2, 88 * DAY)
    site.machine("bench-3", "RTX-A6000", 2, 301 * DAY)

    site.run("grasp-policy", "robotics", "train", 8 * HOUR, {"bench-1": range(3)})
    site.run("splat-render", "vision", "batch", 95 * MINUTE, {"bench-3": range(1)})
    return site.world


class Product(NamedTuple):
    model: str
    sizes: tuple[int, ...]
    price_per_gpu_hour: float
    region: str
    stock: str = "high"  # "low", "none", or "sporadic": sold out for a while, then back
    tier: str = "on-demand"

    def offer(self, provider: str, gpus: int, now: float) -> Offer:
        available = now // RESTOCK_SECONDS % 2 == 1 if self.stock == "sporadic" else self.stock != "none"
        return Offer(
            provider=provider,
            key=f"{gpus}x-{self.model.lower()}",
            gpu_model=self.model,
            gpus=gpus,
            region=self.region,
            tier=self.tier,
            price_per_hour=round(self.price_per_gpu_hour * gpus, 2),
            available=available,
            stock=("high" if self.stock == "high" else "low") if available else None,
            gpu_memory_gib=memory_gib(self.model),
            cpus=2 * CPUS_PER_GPU * gpus,
            memory_gib=2 * MEMORY_GIB_PER_GPU * gpus,
            as_of=moment(now),
        )


PRODUCTS = {
    "cirrus": (
        Product("B200", (8,), 5.2, "us-east", "sporadic"),
        Product("H200", (8,), 3.9, "us-west", "low"),
        Product("H100-SXM", (1, 2, 4, 8), 3.4, "us-east"),
        Product("H100-PCIe", (1,), 2.6, "us-west"),
        Product("A100-80GB-SXM", (4, 8), 1.7, "us-east"),
        Product("A10", (1,), 0.7, "us-west"),
    ),
    "podbay": (
        Product("H200", (1, 2, 4), 3.75, "eu-north"),
        Product("H100-SXM", (1, 2, 4, 8), 2.85, "eu-north", "low"),
        Product("H100-SXM", (8,), 2.35, "us-central", "none", "community"),
        Product("MI300X", (8,), 2.45, "us-central", "none"),
        Product("A100-80GB-SXM", (1, 2), 1.45, "eu-north"),
        Product("L40S", (1, 2, 4), 0.95, "eu-north"),
        Product("RTX-4090", (1, 2), 0.6, "eu-north"),
        Product("RTX-4090", (1,), 0.35, "us-central", "low", "community"),
        Product("L4", (1,), 0.45, "eu-north"),
    ),
}
