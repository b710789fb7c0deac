"""Rules about the package's structure that the import contract cannot express."""

import ast
from collections import Counter

from fairderm.storage import PACKAGE_DIRECTORY

SOURCES = {path: path.read_text(encoding="utf-8") for path in PACKAGE_DIRECTORY.rglob("*.py")}


def test_class_names_are_unique():
    nodes = [node for source in SOURCES.values() for node in ast.parse(source).body]
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == []


def test_no_package_holds_over_a_fifth_of_the_code():
    line_counts = Counter()
    for path, source in SOURCES.items():
        line_counts[path.relative_to(PACKAGE_DIRECTORY).parts[0]] += source.count("\n")
    package, line_count = line_counts.most_common(1)[0]
    assert line_count <= line_counts.total() / 5, package
