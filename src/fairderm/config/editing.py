"""Editing of a study's YAML files, with their comments preserved."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from fairderm.config.params import LINE_WIDTH
from fairderm.storage import write_text


@contextmanager
def edit_yaml(path: Path) -> Iterator[Any]:
    """Yield the document at `path`, and write it back atomically unless the block raises."""
    yaml, stream = YAML(), io.StringIO()
    yaml.preserve_quotes, yaml.width = True, 4 * LINE_WIDTH
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    document = yaml.load(path)
    yield document
    yaml.dump(document, stream)
    write_text(path, stream.getvalue())
