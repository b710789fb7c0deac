"""`fairderm promote`: moving a registry alias."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from fairderm.cli.printing import JsonFlag, print_json, print_message
from fairderm.errors import InputError
lazy from fairderm.registry.gates import GateResult
lazy from fairderm.registry.promotion import Promotion, plan_promotion, plan_rollback
lazy from fairderm.registry.registry import open_registry
lazy from fairderm.study.study import Study
lazy from fairderm.tracking.mirror import Mirror
lazy from fairderm.tracking.store import Tracking

ROW_TITLES = {
    "version": "Version",
    "method": "Method",
    "branch": "Branch",
    "view": "View",
    "auc_weighted_val": "Validation AUC, weighted",
    "auc_val": "Validation AUC",
    "f1_val": "Validation F1",
    "eopp1_val": "Validation Eopp1",
    "auc_test": "Test AUC",
    "sensitivity_test": "Test sensitivity",
    "specificity_test": "Test specificity",
    "f1": "Test F1",
    "eopp1": "Test Eopp1",
}


def promote_model(
    run_or_version: Annotated[
        str | None,
        typer.Argument(
            description="A version number or URI, a run directory or a run id. "
            "Default: the candidate."
        ),
    ] = None,
    alias: Annotated[str, typer.Option(description="The alias to move.")] = "champion",
    model_name: Annotated[
        str | None,
        typer.Option("--model", description="The registered model. Default: the study's task."),
    ] = None,
    rollback: Annotated[
        bool,
        typer.Option(
            "--rollback",
            description="Move the alias to its last earlier version. No gate applies.",
        ),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", description="Check the gates without moving the alias.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", description="Move the alias even if a gate fails.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Move a registry alias to a model version that passes the gates.

    It prints the metrics of the alias's current version and of the proposed one, and the result of
    each gate in registry.gates. If a gate fails, nothing moves and the exit code is 1.

    Example: fairderm promote --model fairderm-diagnosis-by-sex --alias champion
    """
    if rollback and run_or_version:
        raise InputError(
            f"Pass either --rollback or a run or version ({run_or_version!r}), not both."
        )
    study = Study.find_current()
    with Tracking(study).connect() as tracking, open_registry(Mirror(tracking, study)) as registry:
        if rollback:
            promotion = plan_rollback(registry, model_name, alias)
        else:
            promotion = plan_promotion(registry, run_or_version, model_name, alias)
        summaries = promotion.summarize_versions()
        if not as_json:
            typer.echo(_format_comparison(alias, summaries))
        gates = {} if rollback else _evaluate_gates(promotion, force=force)
        failed_names = [name for name, result in gates.items() if result.outcome == "failed"]
        is_refused = bool(failed_names) and not force
        if not (dry_run or is_refused):
            promotion.move_alias()

    uri = f"models:/{promotion.version.name}@{alias}"
    is_moved = not (dry_run or is_refused) and summaries["before"] != summaries["after"]
    if as_json:
        results = [{"name": name} | asdict(result) for name, result in gates.items()]
        print_json(
            {"uri": uri, "moved": is_moved, "refused": is_refused, "gates": results, **summaries}
        )
    else:
        for name, result in gates.items():
            typer.echo(f"Gate {name}: {result.outcome}. {result.message}")
        number = promotion.version.version
        typer.echo(f"{uri} is now version {number}." if is_moved else "Nothing moved.")
    if is_moved:
        print_message("Commit registry/ and run `dvc push` to share this with other clones.")
    if is_refused:
        print_message(
            f"Refused by registry.gates: {', '.join(failed_names)}. Pass --force to override."
        )
        raise typer.Exit(1)


def _evaluate_gates(promotion: Promotion, *, force: bool) -> dict[str, GateResult]:
    """Evaluate the gates of `promotion`. With `force`, a gate that cannot run is no error."""
    try:
        return promotion.evaluate_gates()
    except InputError as error:
        if not force:
            raise
        print_message(f"The gates were not evaluated. {error}")
        return {}


def _format_comparison(alias: str, summaries: dict[str, dict[str, Any] | None]) -> str:
    """Format the version summaries under the keys `before` and `after` as a table."""
    current, proposed = summaries["before"] or {}, summaries["after"] or {}
    lines = [f"{'':26}{alias:>16}{'proposed':>16}"]
    for key, title in ROW_TITLES.items():
        values = [current.get(key), proposed.get(key)]
        cells = [
            f"{value:.3f}" if isinstance(value, float) else str(value or "-") for value in values
        ]
        if values != [None, None]:
            lines.append(f"{title:26}{cells[0]:>16}{cells[1]:>16}")
    if proposed["phantom"]:
        lines.append("Trained on synthetic phantoms: these metrics are not valid for real skin.")
    return "\n".join(lines)
