"""What the user is told about a pod, in its details and before it is stopped or torn down."""

from gpufleet.providers.runpod import RunPodSettings
from gpufleet.providers.runpod.pods import Pod
from gpufleet.providers.runpod.shell import ssh_login
from gpufleet.sdk import Details, Fact
from gpufleet.sdk.http import Fields
from gpufleet.sdk.text import dollars


def describe(pod: Pod, record: Fields, settings: RunPodSettings) -> Details:
    login = ssh_login(pod, record, settings)
    ports = [
        f"{port['private'].text} at {port['ip'].text}:{port['public'].text}"
        for port in record["runtime"]["ports"].members
        if port["ip"].text and port["public"].text
    ]
    facts = {
        "Pod": pod.id,
        "Tier": pod.tier,
        "CUDA": record["cudaVersion"].text,
        "Container disk": f"{pod.disk_gb:g} GB" if pod.disk_gb else None,
        "Volume": _volume(pod) if pod.volume_gb else None,
        "Network volume": ", ".join(pod.network_volumes),
        "Ports": ", ".join(ports),
        "SSH": f"{login.user}@{login.address} port {login.port}" if login else "not ready",
    }
    return Details(facts=[Fact(label=label, value=value) for label, value in facts.items() if value])


def teardown_notes(pod: Pod) -> list[str]:
    lost = (
        f"container disk and its volume ({_volume(pod)}) are" if pod.volume_gb != 0 else "container disk is"
    )
    return [f"Its {lost} deleted.", *_network_volumes(pod)]


def stop_notes(pod: Pod) -> list[str]:
    price = f" about {dollars(pod.stopped_rate * 24)} a day" if pod.stopped_rate else ""
    notes = {
        "Its container disk is wiped.": True,
        f"Its volume ({_volume(pod)}) is kept, and bills{price}.": pod.volume_gb != 0,
        "Its command ends, and is not run again.": pod.state_folder,
        "Someone else may rent its GPUs, and it then cannot start.": pod.gpus,
    }
    return [note for note, applies in notes.items() if applies] + _network_volumes(pod)


def _volume(pod: Pod) -> str:
    return "if it has one" if pod.volume_gb is None else f"{pod.volume_gb:g} GB at {pod.volume_path}"


def _network_volumes(pod: Pod) -> list[str]:
    return [f"The network volume {key} stays, and keeps billing." for key in pod.network_volumes]
