import inspect
from typing import get_args, get_type_hints

from gpufleet import sdk as api
from gpufleet.sdk import protocols


def types_in(annotation):
    if isinstance(annotation, type) and annotation.__module__.startswith("gpufleet"):
        yield annotation
    for inner in annotation if isinstance(annotation, list) else get_args(annotation):
        yield from types_in(inner)


def test_it_exports_every_protocol_and_every_type_that_its_names_lead_to():
    exported = [getattr(api, name) for name in api.__all__]
    classes = [one for one in exported if inspect.isclass(one)]
    methods = [method for one in classes for method in vars(one).values() if inspect.isfunction(method)]
    hints = [hint for one in (*classes, *methods) for hint in get_type_hints(one).values()]
    needed = {kind for hint in hints for kind in types_in(hint)}
    needed |= {
        one for one in vars(protocols).values() if getattr(one, "__module__", "") == protocols.__name__
    }
    assert {api.Node, api.GitSource, api.Watches} <= needed
    assert needed <= set(classes)


def test_it_has_no_name_that_it_does_not_declare():
    assert {
        name for name in vars(api) if not (name.startswith("_") or inspect.ismodule(vars(api)[name]))
    } == set(api.__all__)
