"""What makes a command of a declaration: the options that all share, and the call of the job."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial, wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

from weightsmith.cli.console import run
from weightsmith.cli.options import Cluster, Force, Html, Jobs, Json, OutDir, Quiet, Threads
from weightsmith.core.errors import OutputError

if TYPE_CHECKING:
    from weightsmith.core.report import Report

Declaration: TypeAlias = Callable[..., None]


def _shared(
    *,
    out_dir: OutDir = None,
    jobs: Jobs = None,
    cluster: Cluster = None,
    html: Html = None,
    force: Force = False,
    json: Json = False,
    quiet: Quiet = False,
    threads: Threads = None,
) -> None:
    """Declare the options that follow each command's own."""


def run_verb(verb: str, **arguments: Any) -> "Report":
    """Run the job of one model or the batch of many, imported late so that --help is quick."""
    from weightsmith.batch import dispatch

    return dispatch.run_verb(verb, **arguments)


def command(
    *,
    examples: Mapping[str, str],
    html: bool = False,
    job: Callable[..., "Report"] = run_verb,
    alone: str | None = None,
) -> Callable[[Declaration], Declaration]:
    """Make a command of a function that has the verb's name, its own options, its help and no body.

    The options are named as the job's keywords, with the sources as `src`. `html` adds --html. A `job` other
    than `run_verb` takes the same arguments. A verb that has no batches names its public function in `alone`.
    `examples` maps a purpose to the arguments that serve it. They become the `epilog` of the help.
    """

    def decorate(declaration: Declaration) -> Declaration:
        @wraps(declaration)
        def call(*, json: bool, quiet: bool, html: str | None = None, **arguments: Any) -> None:
            def work() -> "Report":
                if html is not None:
                    _check_page(html, arguments)
                if alone:
                    report: Report = getattr(import_module("weightsmith"), alone)(**arguments)
                    return report
                return job(declaration.__name__, **arguments)

            out_dir, force = arguments.get("out_dir"), arguments.get("force", False)
            keep = None if html is None else partial(_write_page, html, out_dir, force)
            run(work, json=json, quiet=quiet, keep=keep, is_piped=arguments.get("dst") == "-")

        unused = ([] if html else ["html"]) + (["out_dir", "jobs", "cluster", "force"] if alone else [])
        shared = [one for one in inspect.signature(_shared).parameters.values() if one.name not in unused]
        parameters = [*inspect.signature(declaration).parameters.values(), *shared]
        for one in parameters:
            if one.annotation is bool:  # or it would get a --no- form too
                one.default.param_decls = (f"--{one.name.replace('_', '-')}",)
        vars(call)["__signature__"] = inspect.Signature(parameters)
        vars(call)["epilog"] = _epilog(declaration.__name__, examples)
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call

    return decorate


def _epilog(verb: str, examples: Mapping[str, str]) -> str:
    """Return the examples. A first line of one backspace keeps Click from wrapping their commands."""
    lines = (f"  # {purpose}\n  weightsmith {verb} {arguments}" for purpose, arguments in examples.items())
    return "\n".join(["\b", "Examples:", *lines])


def _check_page(page: str, arguments: dict[str, Any]) -> None:
    """Refuse now what would be refused after hours of work."""
    from weightsmith.batch.summaries import is_summary
    from weightsmith.render.html import check_page_support
    from weightsmith.storage.locations import address_of, ends_in_slash, exists, is_remote
    from weightsmith.storage.outputs import output_at

    check_page_support()
    outputs = filter(None, map(arguments.get, ("dst", "out_dir", "csv")))
    if address_of(page) in map(address_of, outputs):
        raise OutputError(f"{page} is named both for the page and for another output. Choose two names.")
    if not page or ends_in_slash(page) or os.path.isdir(page):
        raise OutputError(f"--html takes the name of a file, such as report.html, not the folder {page!r}.")
    if exists(page) and not page.lower().endswith((".html", ".htm")):
        raise OutputError(f"{page} exists and is not named like a page, so it is kept. Choose another name.")
    output = output_at(page, arguments["force"] or is_summary(page, arguments["out_dir"]))
    if not is_remote(page):
        with output.staging():
            pass


def _write_page(page: str, out_dir: str | None, force: bool, report: "Report") -> None:
    from weightsmith.batch.summaries import is_summary, record_summary
    from weightsmith.render.html import write_page

    is_ours = is_summary(page, out_dir)
    if is_ours and not force and getattr(report, "done", None) == 0 and not getattr(report, "failures", ()):
        return  # the page of the run that did the work says more
    write_page(report, page, force or is_ours)
    record_summary(page, out_dir)
