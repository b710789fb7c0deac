"""The content that the page and the card share. Every string is plain text, never markup."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

type Account = dict[str, Any]
type Estimate = dict[str, Any]
type Tone = Literal["problem", "clear", "unknown"]


@dataclass(frozen=True)
class Statements:
    """A list of (subject, sentence) pairs."""

    kind: ClassVar[str] = "statements"
    items: list[tuple[str, str]]


@dataclass(frozen=True)
class KeyFigure:
    """A measure's `name`, formatted `value` and `interval`, and `meaning` in words."""

    name: str
    value: str
    interval: str
    meaning: str


@dataclass(frozen=True)
class KeyFigures:
    """The headline measures."""

    kind: ClassVar[str] = "key_figures"
    items: list[KeyFigure]
    caption: str


@dataclass(frozen=True)
class PageFinding:
    """A `question`, its short `answer`, and the (subject, sentence) pairs that support it."""

    kind: ClassVar[str] = "finding"
    question: str
    answer: str
    tone: Tone
    details: list[tuple[str, str]]


@dataclass(frozen=True)
class Marker:
    """A forest plot's estimate, bounds and reference line, as fractions of the axis length."""

    value: float
    low: float
    high: float
    reference: float


@dataclass(frozen=True)
class Cell:
    """A table cell: its `text`, a less prominent `detail`, and a forest plot's `marker`."""

    text: str
    detail: str = ""
    marker: Marker | None = None
    is_problem: bool = False


@dataclass(frozen=True)
class Row:
    """A table row. `is_emphasized` marks the deployed setting or a total."""

    cells: list[Cell]
    is_emphasized: bool = False


@dataclass(frozen=True)
class PageTable:
    """A table whose first `text_column_count` columns hold text, and the others numbers.

    Attributes:
        axis: The labels of the start and the end of the markers' axis.
        is_collapsed: Whether the page shows only the title until it is clicked or printed.
    """

    kind: ClassVar[str] = "table"
    title: str
    headings: list[str]
    rows: list[Row]
    caption: str = ""
    text_column_count: int = 1
    axis: tuple[str, str] | None = None
    is_collapsed: bool = False


@dataclass(frozen=True)
class Chart:
    """An SVG chart. The card has no images, and shows the `summary` instead."""

    kind: ClassVar[str] = "chart"
    title: str
    svg: str
    caption: str
    summary: str = ""


@dataclass(frozen=True)
class Gallery:
    """Images as (base64 JPEG, label) pairs. The card shows only the title and the caption."""

    kind: ClassVar[str] = "gallery"
    title: str
    items: list[tuple[str, str]]
    caption: str
    is_collapsed: bool = False


type Block = Gallery | Statements | KeyFigures | PageFinding | PageTable | Chart


@dataclass(frozen=True)
class PageSection:
    """A titled part of the page. Each of `rows` is a list of blocks that stand side by side."""

    title: str
    rows: list[list[Block]] = field(default_factory=list)
