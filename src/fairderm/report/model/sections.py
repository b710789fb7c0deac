"""The sections of the page and the card, in order, and their rendering."""

import base64
import re
from collections.abc import Callable

import jinja2

from fairderm.report.model.accuracy import build_accuracy_section, build_diagnosis_section
from fairderm.report.model.blocks import Account, PageSection
from fairderm.report.model.evidence import build_evidence_section, build_limits_section
from fairderm.report.model.findings import build_findings_section
from fairderm.report.model.groups import build_group_section
from fairderm.report.model.image_tests import build_image_test_section
from fairderm.report.model.summary import build_summary_section

# A section without rows is left out.
SECTION_BUILDERS: tuple[Callable[[Account], PageSection], ...] = (
    build_summary_section,
    build_findings_section,
    build_accuracy_section,
    build_group_section,
    build_diagnosis_section,
    build_image_test_section,
    build_evidence_section,
    build_limits_section,
)
PHANTOM_WARNING = "Trained on synthetic phantoms. These figures do not apply to real skin."
# An underscore within a word is not markup.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])")
_ENTITY_BY_CHARACTER = str.maketrans({"<": "&lt;", ">": "&gt;"})


def render_sections(template_name: str, account: Account) -> str:
    """Render the sections of `account` with the template `layout/template_name`.

    Every value is escaped: as HTML in an `.html.jinja` template, and otherwise as Markdown.
    """
    is_html = template_name.endswith(".html.jinja")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fairderm.report.model", "layout"),
        autoescape=is_html,
        finalize=None if is_html else _escape_markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["base64"] = lambda text: base64.b64encode(text.encode()).decode()
    sections = [build_section(account) for build_section in SECTION_BUILDERS]
    return environment.get_template(template_name).render(
        name=account["name"],
        classes=account["classes"],
        warning=PHANTOM_WARNING if account["data"].get("phantom") else "",
        sections=[section for section in sections if section.rows],
    )


def _escape_markdown(value: object) -> str:
    text = re.sub(r"&(?=#?\w+;)", "&amp;", " ".join(str(value).split()))
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text).translate(_ENTITY_BY_CHARACTER)
