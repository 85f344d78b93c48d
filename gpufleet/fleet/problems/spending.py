"""Spend over the budget, and credit that is about to run out."""

from collections.abc import Iterator

from gpufleet.fleet.problems.finding import Evidence
from gpufleet.model import Problem
from gpufleet.text import counted
from gpufleet.units import HOURS_PER_MONTH, brief_duration, dollars

CREDIT_WARNING_HOURS = 24


def find_overspending(evidence: Evidence) -> Iterator[Problem]:
    snapshot, budget = evidence.snapshot, evidence.config.budget
    periods = (
        ("hour", 1, budget.per_hour),
        ("day", 24, budget.per_day),
        ("month", HOURS_PER_MONTH, budget.per_month),
    )
    limits = [(amount / hours, period, hours) for period, hours, amount in periods if amount]
    if limits and snapshot.totals.cost_per_hour > min(limits)[0]:
        (limit, period, hours), totals = min(limits), snapshot.totals
        unpriced = (
            f", not counting {counted(totals.gpus_unpriced, 'unpriced GPU')}" if totals.gpus_unpriced else ""
        )
        spend = f"{dollars(totals.cost_per_hour * hours)} per {period}{unpriced}"
        yield Problem(
            kind="budget",
            key="budget:fleet",
            subject="fleet",
            name="fleet",
            message=f"The fleet now costs {spend}; the budget is {dollars(limit * hours)}.",
            summary="over budget",
            cost_per_hour=totals.cost_per_hour - limit,
        )
    for provider in snapshot.providers:
        credit = provider.credit
        if credit and credit.hours_left is not None and credit.hours_left < CREDIT_WARNING_HOURS:
            left = brief_duration(credit.hours_left * 3600)
            yield Problem(
                kind="budget",
                key=f"budget:{provider.name}",
                subject=provider.name,
                name=provider.name,
                provider=provider.name,
                message=f"{dollars(credit.balance)} of credit is left, which lasts {left}. Top it up.",
                summary=f"{left} of credit left",
            )
