"""The served model's fixed lists of code and requirements, and MLflow's import environment."""

import re
import sys
from importlib.metadata import packages_distributions

import grimp
import pytest
from packaging.utils import canonicalize_name

from fairderm.registry.packaging import REQUIREMENTS, SEGMENTER_REQUIREMENTS, copy_sources

ENTRY_MODULE = "fairderm.registry.served"


@pytest.fixture(scope="module")
def served_imports():
    """The modules and top-level libraries that the entry point imports, directly or not."""
    graph = grimp.build_graph(
        "fairderm",
        include_external_packages=True,
        exclude_type_checking_imports=True,
        cache_dir=None,
    )
    modules = graph.find_upstream_modules(ENTRY_MODULE)
    # Importing a module also runs its package's __init__.py. The copy's root package is empty.
    for package in {module.rpartition(".")[0] for module in modules} - {"", "fairderm"}:
        modules |= graph.find_upstream_modules(package)
    return modules


def test_copied_sources_include_every_imported_module(served_imports, tmp_path):
    _, package_directory = copy_sources(tmp_path)
    copied_modules = {
        ".".join(("fairderm", *path.relative_to(package_directory).with_suffix("").parts))
        for path in package_directory.rglob("*.py")
    }
    copied_modules = {module.removesuffix(".__init__") for module in copied_modules} - {"fairderm"}
    required_modules = {module for module in served_imports if module.split(".")[0] == "fairderm"}
    assert "fairderm.vision.noisecrop" in required_modules
    assert required_modules - copied_modules == set(), "Add these to SOURCE_PATTERNS."


@pytest.mark.slow
def test_requirements_include_every_imported_library(served_imports):
    libraries = {module.split(".")[0] for module in served_imports}
    libraries -= {"fairderm", *sys.stdlib_module_names}
    distributions, requirements = packages_distributions(), {*REQUIREMENTS, *SEGMENTER_REQUIREMENTS}
    missing_libraries = {
        library
        for library in libraries
        if requirements.isdisjoint(map(canonicalize_name, distributions[library]))
    }
    assert "torch" in libraries
    assert missing_libraries == set(), "Add the distributions of these to REQUIREMENTS."


def test_copied_sources_do_not_import_fairderm(tmp_path):
    entry_point, package_directory = copy_sources(tmp_path)
    assert f"from {package_directory.name}.errors import" in entry_point.read_text()
    for path in tmp_path.rglob("*.py"):
        assert not re.search(r"\b(from|import) fairderm\b", path.read_text(encoding="utf-8")), path


@pytest.mark.slow
@pytest.mark.parametrize("package", ["fairderm.registry", "fairderm.tracking"])
def test_package_disables_telemetry_before_mlflow_is_imported(package, run_command, monkeypatch):
    """Python imports a package before any of its modules, so this covers every module."""
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    script = (
        f"import os, sys, {package}\n"
        "print(os.environ['MLFLOW_DISABLE_TELEMETRY'], 'mlflow' in sys.modules)"
    )
    assert run_command(sys.executable, "-c", script).stdout.split() == ["true", "False"]
