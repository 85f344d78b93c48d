"""The filter language: `h100`, `provider:prod status:ready,cordoned`, `name:llama-*`, `a|b`, `!text`.

A row must match every term. A bare word may be anywhere in its text; a key's value must be the whole field.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from gpufleet.catalogs import gpus
from gpufleet.errors import UsageError
from gpufleet.model import Gpu, Job, Node, Offer, Problem, Target
from gpufleet.model.record import per_record
from gpufleet.model.snapshot import Snapshot, User

KEYS = (
    *("name", "provider", "status", "gpu", "card", "owner", "namespace", "queue"),
    *("node", "job", "kind", "region", "tier", "label", "problem", "actor"),
)
ME = "me"  # as an owner
_NOBODY = User()
_ALIASES = {"model": "gpu", "ns": "namespace", "user": "owner", "state": "status"}
_TERM = re.compile(r'(!?)(?:([A-Za-z_]+):)?((?:"[^"]*"?|[^\s"])*)')
_SELECTOR = re.compile(r"(?<!\S)-l +(\S+)")  # as in k9s and kubectl

Fields = Mapping[str, Callable[[Any], Iterable[str | None]]]


def _labels(target: Target) -> list[str]:
    return [*target.labels, *(f"{name}={value}" for name, value in target.labels.items())]


@per_record
def _models(node: Node) -> tuple[str | None, ...]:
    return tuple({node.gpu_model, *(card.model for card in node.cards or ())})


def state_words(card: Gpu) -> tuple[str, ...]:
    return (card.state, "reserved") if card.reserved and card.state == "unavailable" else (card.state,)


_NODE: Fields = {
    "name": lambda node: (node.name, node.id, *node.aliases),
    "node": lambda node: (node.name, node.id, *node.aliases),
    "provider": lambda node: (node.provider,),
    "status": lambda node: (node.status, node.raw_status),
    "gpu": _models,
    "card": lambda node: {word for card in node.cards or () for word in state_words(card)},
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

    def __init__(self, key: str | None, value: str, user: User, *, negated: bool) -> None:
        self.key, self.value, self.negated = key, value.casefold(), negated
        self._choices = [choice for choice in re.split("[,|]" if key else "[|]", self.value) if choice]
        self.user = user if key == "owner" and ME in self._choices else None
        self._choices += [login.casefold() for login in user.logins] if self.user else []
        self.accepts = cache(self._accepts)  # Thousands of rows share a few values.
        self.in_node, self.in_job = self._test(_NODE, _node_text), self._test(_JOB, _job_text)
        if self.user:
            self.in_node, self.in_job = _or_owned(self.in_node, user), _or_owned(self.in_job, user)
        self.in_offer, self.in_problem = self._test(_OFFER, _offer_text), self._test(_PROBLEM, _problem_text)
        if self.user and user.logins_at:
            by_name = self.in_problem
            self.in_problem = lambda it: (it.provider, it.owner) in user.logins_at or by_name(it)

    def _accepts(self, field: str | None) -> bool:
        if not field:
            return False
        if self.key is None:
            return any(choice in field.casefold() for choice in self._choices)
        return any(self._is(choice, field) for choice in self._choices)

    def _is(self, choice: str, field: str) -> bool:
        if "*" in choice:
            return fnmatchcase(field.casefold(), choice.replace("[", "[[]").replace("?", "[?]"))
        return choice == field.casefold() or (self.key == "gpu" and gpus.matches(choice, field))

    def _test(self, fields: Fields, text: Callable[[Any], str]) -> Callable[[Any], bool]:
        choices, accepts = self._choices, self.accepts
        if self.key is None and len(choices) == 1:
            value = choices[0]
            return lambda record: value in text(record)
        if self.key is None:
            return lambda record: any(map(text(record).__contains__, choices))
        field = fields.get(self.key, lambda _: ())
        return lambda record: any(map(accepts, field(record)))


def _or_owned(test: Callable[[Any], bool], user: User) -> Callable[[Any], bool]:
    return lambda row: user.owns(row) or test(row)


def matches(terms: Iterable[Term], row: Target, snapshot: Snapshot) -> bool:
    """For what destroys: a rented machine answers to its jobs' fields too, and a job to its nodes'."""

    def finds(term: Term) -> bool:
        if term.key == "problem":
            return any(it.subject == row.id and term.accepts(it.kind) for it in snapshot.problems)
        if isinstance(row, Job):
            return term.in_job(row) or (
                term.key in JOB_BY_NODE and any(map(term.in_node, snapshot.nodes_of(row)))
            )
        by_job = term.key in NODE_BY_JOB or term.key == "label"
        return term.in_node(row) or (by_job and any(map(term.in_job, snapshot.jobs_on(row))))

    return all(finds(term) != term.negated for term in terms)


def _as_label_terms(selector: re.Match[str]) -> str:
    rules = (rule.replace("==", "=") for rule in selector[1].split(",") if rule)
    return " ".join(f"{'!' * ('!' in rule)}label:{rule.replace('!', '')}" for rule in rules)


def parse_filter(text: str, user: User = _NOBODY) -> list[Term]:
    """A term with no value yet, as in `provider:`, is left out: it is still being typed."""
    terms = []
    for negation, written_key, value in _TERM.findall(_SELECTOR.sub(_as_label_terms, text)):
        key = _ALIASES.get(written_key.lower(), written_key.lower()) or None
        if key and key not in KEYS:
            fix = f'Use {", ".join(KEYS)}; or put text that has a colon in "quotes".'
            raise UsageError(f"Unknown filter key {written_key!r}", fix)
        value = value.replace('"', "")
        if value.strip(",|" if key else "|"):
            terms.append(Term(key, value, user, negated=bool(negation)))
    return terms
