"""The filter language: `h100`, `provider:prod status:ready,cordoned`, `name:llama-*`, `!text`.

A row must match every term. A bare word may be anywhere in its text; a key's value must be the whole field.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from gpufleet.catalogs import gpus
from gpufleet.errors import UsageError
from gpufleet.model import Job, Node, Offer, Problem, Target
from gpufleet.model.record import per_record

KEYS = (
    *("name", "provider", "status", "gpu", "card", "owner", "namespace", "queue"),
    *("node", "job", "kind", "region", "tier", "label", "problem"),
)
_ALIASES = {"model": "gpu", "ns": "namespace", "user": "owner", "state": "status"}
_TERM = re.compile(r'(!?)(?:([A-Za-z_]+):)?((?:"[^"]*"?|[^\s"])*)')

Fields = Mapping[str, Callable[[Any], Iterable[str | None]]]


def _labels(target: Target) -> list[str]:
    return [*target.labels, *(f"{name}={value}" for name, value in target.labels.items())]


@per_record
def _models(node: Node) -> tuple[str | None, ...]:
    return tuple({node.gpu_model, *(card.model for card in node.cards or ())})


_NODE: Fields = {
    "name": lambda node: (node.name, node.id),
    "node": lambda node: (node.name, node.id),
    "provider": lambda node: (node.provider,),
    "status": lambda node: (node.status, node.raw_status),
    "gpu": _models,
    "card": lambda node: {card.state for card in node.cards or ()},
    "owner": lambda node: (node.owner,),
    "region": lambda node: (node.region,),
    "tier": lambda node: ("spot" if node.spot else "on-demand" if node.rented else "owned",),
    "label": _labels,
}
_JOB: Fields = {
    "name": lambda job: (job.name, job.id),
    "job": lambda job: (job.name, job.id),
    "provider": lambda job: (job.provider,),
    "status": lambda job: (job.status, job.raw_status),
    "gpu": lambda job: (job.gpu_model,),
    "owner": lambda job: (job.owner,),
    "namespace": lambda job: (job.namespace,),
    "queue": lambda job: (job.queue,),
    "kind": lambda job: (job.kind,),
    "label": _labels,
}
_OFFER: Fields = {
    "name": lambda offer: (offer.key,),
    "provider": lambda offer: (offer.provider,),
    "status": lambda offer: ({True: "available", False: "sold-out", None: "unknown"}[offer.available],),
    "gpu": lambda offer: (offer.gpu_model,),
    "region": lambda offer: (offer.region,),
    "tier": lambda offer: (offer.tier,),
}
_PROBLEM: Fields = {
    "name": lambda problem: (problem.name,),
    "provider": lambda problem: (problem.provider,),
    "owner": lambda problem: (problem.owner,),
    "kind": lambda problem: (problem.kind,),
    "problem": lambda problem: (problem.kind,),
}
# A node is also found by these keys of the jobs on it, and a job by these of its nodes. None is a bare word.
NODE_BY_JOB = (None, "owner", "namespace", "queue", "job")
JOB_BY_NODE = (None, "gpu", "node", "region", "tier")


def _haystack(*fields: str | None) -> str:
    return "\n".join(filter(None, fields)).casefold()


@per_record
def _node_text(node: Node) -> str:
    place = (node.provider, node.region, node.address, node.instance_type)
    return _haystack(node.name, node.status, node.owner, *place, *_models(node))


@per_record
def _job_text(job: Job) -> str:
    place = (job.provider, job.namespace, job.queue)
    return _haystack(job.name, job.status, job.owner, *place, job.kind, job.gpu_model)


def _offer_text(offer: Offer) -> str:
    return _haystack(offer.provider, offer.gpu_model, offer.region, offer.tier, offer.stock)


def _problem_text(problem: Problem) -> str:
    return _haystack(problem.kind, problem.name, problem.provider, problem.owner, problem.summary)


class Term:
    """One word of a filter. The `in_` functions test a record's own fields, and ignore `negated`."""

    def __init__(self, key: str | None, value: str, *, negated: bool) -> None:
        self.key, self.value, self.negated = key, value.casefold(), negated
        self._choices = [choice for choice in self.value.split(",") if choice]
        self.accepts = cache(self._accepts)  # Thousands of rows share a few values.
        self.in_node, self.in_job = self._test(_NODE, _node_text), self._test(_JOB, _job_text)
        self.in_offer, self.in_problem = self._test(_OFFER, _offer_text), self._test(_PROBLEM, _problem_text)

    def _accepts(self, field: str | None) -> bool:
        if not field:
            return False
        if self.key is None:
            return self.value in field.casefold()
        return any(self._is(choice, field) for choice in self._choices)

    def _is(self, choice: str, field: str) -> bool:
        if "*" in choice:
            return fnmatchcase(field.casefold(), choice.replace("[", "[[]").replace("?", "[?]"))
        return choice == field.casefold() or (self.key == "gpu" and gpus.matches(choice, field))

    def _test(self, fields: Fields, text: Callable[[Any], str]) -> Callable[[Any], bool]:
        value, accepts = self.value, self.accepts
        if self.key is None:
            return lambda record: value in text(record)
        field = fields.get(self.key, lambda _: ())
        return lambda record: any(map(accepts, field(record)))


def parse_filter(text: str) -> list[Term]:
    """A term with no value yet, as in `provider:`, is left out: it is still being typed."""
    terms = []
    for negation, written_key, value in _TERM.findall(text):
        key = _ALIASES.get(written_key.lower(), written_key.lower()) or None
        if key and key not in KEYS:
            fix = f'Use {", ".join(KEYS)}; or put text that has a colon in "quotes".'
            raise UsageError(f"Unknown filter key {written_key!r}", fix)
        value = value.replace('"', "")
        if value.strip(",") if key else value:
            terms.append(Term(key, value, negated=bool(negation)))
    return terms
