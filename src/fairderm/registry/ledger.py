"""`registry/ledger.json`: a study's model versions, aliases and alias histories. git versions it.

A version is identified by its content hash. The dataclass fields are JSON keys.
"""

from dataclasses import asdict, dataclass, field
from typing import Any, Self

from fairderm.storage import read_json, write_json
from fairderm.study.records import Record
from fairderm.study.study import Study

REGISTRY_DIRECTORY = "registry"
LEDGER_FILE = f"{REGISTRY_DIRECTORY}/ledger.json"
CANDIDATE_ALIAS = "candidate"
MAX_HISTORY_LENGTH = 100


@dataclass
class VersionEntry:
    """One model version."""

    number: int
    description: str
    tags: dict[str, str]
    record: Record | None
    """The run that it was made from. None if it is not this study's, and so cannot be rebuilt."""
    data_version: str | None = None
    deleted: bool = False


@dataclass(frozen=True)
class AliasEntry:
    """The state of one alias."""

    content: str | None = None
    """The content hash of its version. None if the alias was removed."""
    history: list[str] = field(default_factory=list)
    """The content hashes that it has pointed at, oldest first."""
    revision: int = 0
    """The number of changes. Of two copies of the state, the higher revision is the newer."""

    def move_to(self, content: str | None) -> AliasEntry:
        """Return the state after pointing the alias at `content`, or removing it for None."""
        if content == self.content:
            return self
        history = list(self.history)
        if content and history[-1:] != [content]:
            history.append(content)
        return AliasEntry(content, history[-MAX_HISTORY_LENGTH:], self.revision + 1)


@dataclass
class ModelEntry:
    """One registered model."""

    versions: dict[str, VersionEntry] = field(default_factory=dict)
    """By content hash."""
    aliases: dict[str, AliasEntry] = field(default_factory=dict)
    selected: str | None = None
    """The content hash that the pipeline last selected as `candidate`."""

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        """Parse one entry of the ledger's `models`."""
        versions = {
            key: VersionEntry(**entry | {"record": entry["record"] and Record(**entry["record"])})
            for key, entry in content["versions"].items()
        }
        aliases = {alias: AliasEntry(**entry) for alias, entry in content["aliases"].items()}
        return cls(versions, aliases, content["selected"])

    @property
    def next_number(self) -> int:
        """The number of a new version. A deleted version's number is never reused."""
        return 1 + max((version.number for version in self.versions.values()), default=0)

    def get_alias(self, alias: str) -> AliasEntry:
        """Return the state of `alias`, which is empty if it was never set."""
        return self.aliases.get(alias, AliasEntry())

    def select_candidate(self, content: str) -> None:
        """Point `candidate` at `content`. A manual move stays until the selection changes."""
        candidate = self.get_alias(CANDIDATE_ALIAS)
        if candidate.content is None or self.selected != content:
            self.aliases[CANDIDATE_ALIAS] = candidate.move_to(content)
            self.selected = content


class Ledger:
    """The ledger of `study`, which is empty if the file does not exist.

    Attributes:
        models: The registered models by name. `save` writes changes to them.
    """

    def __init__(self, study: Study) -> None:
        self.path = study.root / LEDGER_FILE
        self._saved_models = read_json(self.path)["models"] if self.path.exists() else {}
        self.models = {
            name: ModelEntry.from_dict(entry) for name, entry in self._saved_models.items()
        }

    def save(self) -> None:
        """Write the ledger atomically, if it has changed."""
        models = {name: asdict(model) for name, model in self.models.items() if model.versions}
        if models != self._saved_models:
            write_json(self.path, {"models": models})
            self._saved_models = models
