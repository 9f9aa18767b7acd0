"""Telling a command for one model from a batch."""

from typing import Any

from weightsmith.batch.verb import Verb
from weightsmith.batch.verbs import verb_named
from weightsmith.core.errors import UsageError
from weightsmith.core.report import Report
from weightsmith.sources.expansion import Unit, is_list
from weightsmith.storage.locations import locate


def run_verb(
    name: str,
    src: list[str],
    *,
    out_dir: str | None,
    jobs: int | None,
    cluster: str | None,
    force: bool,
    dst: str | None = None,
    **options: Any,
) -> Report:
    """Run the job for one model, or a batch for several or if an option of batches is given."""
    verb = verb_named(name)
    asks_for_batch = (out_dir, jobs, cluster) != (None, None, None)
    if dst is not None and (asks_for_batch or len(src) > 1):
        second = f" {src[1]!r} was taken for a second source." if len(src) > 1 else ""
        raise UsageError(
            f"-o names one output.{second} With several sources, --jobs or --cluster, use --out-dir instead."
        )
    if dst is None and (asks_for_batch or verb.needs_output or len(src) > 1 or _is_many(verb, src[0])):
        from weightsmith.batch.runner import run_batch

        return run_batch(name, src, out_dir, jobs=jobs, cluster=cluster, force=force, **options)
    writing = {"dst": dst, "force": force} if verb.writes else {}
    return verb.job(**{verb.source: src[0]}, **writing, **options)


def _is_many(verb: Verb, source: str) -> bool:
    return is_list(source) or (verb.unit is Unit.ARCHIVE and locate(source)[1] is None)
