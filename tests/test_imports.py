"""Rules for imports that import-linter cannot express. Late imports and those for type checkers count."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name

import pytest

from tests.support.requirements import REPOSITORY

FILES = {
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (REPOSITORY / "gpufleet").rglob("*.py")
}
# Every name in an `__all__` is a promise. `gpufleet.sdk` itself also holds the whole released API.
MAX_EXPORTS = 30
MAX_TOP_LEVEL_EXPORTS = 95


def imports_of(module):
    """What it takes from gpufleet's own code, as (module, name). The name is None where none is used."""
    package = module if FILES[module].stem == "__init__" else module.rpartition(".")[0]
    nodes = list(ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))))

    def through(source, local_name):
        attributes = (node for node in nodes if isinstance(node, ast.Attribute))
        names = {node.attr for node in attributes if ast.unparse(node.value) == local_name}
        return [(source, name) for name in names or [None]]

    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from through(alias.name, alias.asname or alias.name) if alias.name in FILES else ()
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names if source in FILES else ():
                inner = f"{source}.{alias.name}"
                yield from (
                    through(inner, alias.asname or alias.name) if inner in FILES else [(source, alias.name)]
                )


@pytest.fixture(scope="module")
def imports():
    return {module: set(imports_of(module)) for module in FILES}


@pytest.fixture(scope="module")
def provider_imports(imports):
    """(importer, module, name) for all that a built-in provider takes from outside its own folder."""
    folders = [f"{name}." for name, path in FILES.items() if path.match("gpufleet/providers/*/__init__.py")]
    found = [
        (importer, module, name)
        for folder in folders
        for importer in imports
        if f"{importer}.".startswith(folder)
        for module, name in imports[importer]
        if not f"{module}.".startswith(folder)
    ]
    assert found
    return found


def test_there_is_no_cycle_between_files(imports):
    graph = {module: {source for source, _ in imports[module]} - {module} for module in imports}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_built_in_providers_import_only_what_the_sdk_exports(provider_imports):
    def is_exported(module, name):
        in_sdk = f"{module}.".startswith("gpufleet.sdk.")
        return in_sdk and name in getattr(import_module(module), "__all__", ())

    private = [
        f"{importer}: {name or 'all'} of {module}"
        for importer, module, name in provider_imports
        if not is_exported(module, name)
    ]
    assert not private, "Not in the `__all__` of an sdk module:\n" + "\n".join(sorted(private))


def test_the_sdk_modules_that_providers_import_export_few_names(provider_imports):
    for module in {module for _, module, _ in provider_imports}:
        exports = getattr(import_module(module), "__all__", ())
        assert 0 < len(exports) <= (MAX_TOP_LEVEL_EXPORTS if module == "gpufleet.sdk" else MAX_EXPORTS), (
            module
        )
