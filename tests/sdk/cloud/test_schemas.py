"""Our requests and the fakes' replies, against the vendors' published schemas."""

import json
import re
from contextlib import suppress
from functools import reduce

import pytest
from jsonschema import Draft202012Validator

from gpufleet.errors import ProviderError
from gpufleet.model import RegistryLogin
from gpufleet.sdk.protocols import LogOptions, StopsAndStarts
from gpufleet.secret import Secret
from tests.support.renting import launch, only_node, plan, soon
from tests.support.requirements import third_party

SCHEMAS = {
    "runpod": "runpod-v2-openapi.json",
    "lambda": "lambda-openapi.json",
    "fluidstack": "fluidstack-platform-openapi.json",
}
# RunPod documents these, but added them after the schema was published.
NEWER_OPERATIONS = {"execute", "get_balance", "get_limits"}
NEWER_FIELDS = {"entrypoint", "cmd", "minRamPerGpu", "minVcpuCountPerGpu", "cursor"}

pytestmark = pytest.mark.parametrize("cloud", ["runpod", "lambda_cloud", "fluidstack"], indirect=True)


class Schema:
    def __init__(self, document):
        self._document = document

    def faults(self, call):
        item = self._path_item(call.path)
        operation = item[call.method.lower()]
        parameters = [
            self._resolve(each) for each in operation.get("parameters", []) + item.get("parameters", [])
        ]
        known = {parameter["name"] for parameter in parameters if parameter["in"] == "query"}
        yield from (f"unknown parameter {name}" for name in call.query.keys() - known - NEWER_FIELDS)
        if call.body is not None:
            yield from self._against(operation["requestBody"], without_newer_fields(call.body))
        responses = operation["responses"]
        response = responses.get(str(call.reply.status)) or responses.get("default")
        if response is None and call.reply.status < 400:
            yield f"unknown status {call.reply.status}"
        if response and call.reply.body is not None:
            yield from self._against(response, call.reply.body)

    def _path_item(self, path):
        paths = self._document["paths"]
        return next(paths[each] for each in paths if re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", each), path))

    def _resolve(self, part):
        return reduce(dict.get, part["$ref"].split("/")[1:], self._document) if "$ref" in part else part

    def _against(self, message, data):
        schema = next(iter(self._resolve(message)["content"].values()))["schema"]
        validator = Draft202012Validator(schema | {"components": self._document["components"]})
        return (error.message for error in validator.iter_errors(data))


def without_newer_fields(body):
    if not isinstance(body, dict):
        return body
    return {name: without_newer_fields(value) for name, value in body.items() if name not in NEWER_FIELDS}


def use_everything(cloud, provider):
    if cloud.type == "runpod":
        cloud.add_volume("data", 100)
        cloud.add_endpoint("chat", running=1)
    if cloud.type == "lambda":
        cloud.add_filesystem("data")
    login = RegistryLogin(
        server="registry.example.com", username="team", password=Secret("registry-password")
    )
    task = {"cpus": 4, "memory_gib": 16, "disk_gib": 99, "ports": (8000,), "labels": {"team": "vision"}}
    launch(provider, image="example/trainer:1", command=("echo", "hello"), registry=login, **task)
    node = only_node(provider)
    list(provider.checks(soon()))
    if cloud.type == "runpod":
        job = provider.inventory(soon()).jobs[0]
        list(provider.logs(job, job.replicas[0], LogOptions(follow=True), soon()))
        provider.describe(node, soon())
    else:
        provider.machine(node.key, soon())
    if isinstance(provider, StopsAndStarts):
        provider.stop(node, soon())
        provider.start(only_node(provider), soon())
    provider.terminate(node, soon())
    provider.terminate(node, soon())
    planned = plan(provider)
    cloud.set_stock(False)
    with suppress(ProviderError):
        provider.submit(planned, soon())


@pytest.fixture
def schema(cloud):
    return Schema(json.loads(third_party(f"reference/specs/{SCHEMAS[cloud.type]}").read_text()))


def test_every_call_and_reply_fits_the_published_schema(cloud, schema, folders):
    use_everything(cloud, cloud.provider(folders))
    calls = [call for call in cloud.calls if call.operation not in NEWER_OPERATIONS and call.reply]
    assert {"list_machines", "get_machine", "offers", "launch", "terminate"} <= {c.operation for c in calls}
    assert [(call.operation, fault) for call in calls for fault in schema.faults(call)] == []


def test_the_schema_catches_a_wrong_request(cloud, schema, folders):
    launch(cloud.provider(folders))
    (call,) = cloud.calls_of("launch")
    call.raw_body = json.dumps(call.body | {"name": 7}).encode()
    assert list(schema.faults(call))
