"""`image_id`: a container image, a machine image, or one of them for each region."""

import re
from collections.abc import Mapping

from gpufleet.documents import Located
from gpufleet.model import RegistryLogin, Task
from gpufleet.tasks.findings import Findings

CONTAINER_PREFIX = "docker:"
DOCKER_HUB = "docker.io"

_REFERENCE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/@+-]{0,999}")
# GCP's and Azure's machine images are paths too, but start with no registry and end with no tag.
_CLEARLY_A_CONTAINER = re.compile(r"[^/]*\.[^/]*/.+|[^:]+:[^:]+")


def images_by_region(field: Located, task: Task, findings: Findings) -> dict[str | None, str | None]:
    """The container image for each region that `task` may run in. None: any region, the default image."""
    if not isinstance(field.value, Mapping):
        return {task.region: _image(field, task.registry, findings)}
    by_region = field.given()
    if task.region is None:
        return {region: _image(image, task.registry, findings) for region, image in by_region.items()}
    if task.region not in by_region:
        raise field.error(f"`image_id` has no image for the region {task.region}")
    return {task.region: _image(by_region[task.region], task.registry, findings)}


def _image(field: Located, registry: RegistryLogin | None, findings: Findings) -> str | None:
    text = field.text().strip()
    if text.startswith("skypilot:"):
        findings.warn(field, f"the machine image {text} is ignored: the provider's default image is used")
        return None
    if not text.startswith(CONTAINER_PREFIX) and not _CLEARLY_A_CONTAINER.fullmatch(text):
        raise field.error(
            f"{text[:100]!r} is a machine image, and gpufleet only runs container images",
            f"Name one as {CONTAINER_PREFIX}IMAGE, or pass --image.",
        )
    image = text.removeprefix(CONTAINER_PREFIX).strip()
    if not _REFERENCE.fullmatch(image) or "://" in image:
        raise field.error(f"{image[:100]!r} is not an image name", "Write it as ghcr.io/team/image:tag.")
    if registry and not registry.server.endswith(DOCKER_HUB) and not _names_a_registry(image):
        image = f"{registry.server}/{image}"
        findings.warn(field, f"the image names no registry, so the login's is used: {image}")
    return image


def _names_a_registry(image: str) -> bool:
    host, slash, _ = image.partition("/")
    return bool(slash) and ("." in host or ":" in host or host == "localhost")
