"""A verb as a batch sees it, and one item's work as data."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import Any, TypeAlias, get_args

from weightsmith.batch.receipts import Receipt
from weightsmith.batch.report import BatchItem
from weightsmith.core.errors import system_errors_explained
from weightsmith.core.report import Failure, Report
from weightsmith.sources.expansion import Unit
from weightsmith.sources.items import Item
from weightsmith.steps.dependants import Scope
from weightsmith.storage.locations import Location
from weightsmith.storage.urls import redact

Options: TypeAlias = Mapping[str, Any]
Outcome: TypeAlias = BatchItem | Failure
Executor: TypeAlias = Callable[[Sequence["Task"]], Iterable[tuple[int, Outcome]]]


@dataclass(frozen=True)
class Verb:
    """A verb's row. One that needs more overrides the hooks, which are the methods from `job` on."""

    name: str
    unit: Unit
    # An output's path in the mirrored tree, where a folder's ends in a slash. None if the job only reports.
    naming: Callable[[Item, Options], str] | None = None
    source: str = "src"  # the job's parameter that takes the item
    needs_output: bool = False  # it has no default name for one
    takes_parts: bool = False  # it reads no values, so one shard of a model will do
    only_checks: bool = False  # so a batch in which any item fails does not pass

    @property
    def writes(self) -> bool:
        return self.naming is not None

    @cached_property
    def file_options(self) -> set[str]:
        """Those that may name a file, whose content then counts as much as the source's."""
        kinds = {
            key: get_args(each.annotation) for key, each in inspect.signature(self.job).parameters.items()
        }
        return {key for key in kinds if set(get_args(Location)) <= set(kinds[key])} - {self.source, "dst"}

    def output_name(self, item: Item, options: Options) -> str:
        return self.naming(item, options) if self.naming else f"{item.relative}.{self.name}.json"

    @property
    def job(self) -> Callable[..., Report]:
        job: Callable[..., Report] = getattr(import_module(f"weightsmith.jobs.{self.name}"), self.name)
        return system_errors_explained()(job)

    def reads_values(self, options: Options) -> bool:
        return not self.takes_parts

    def select(self, items: Sequence[Item], options: Options, out_dir: str | None) -> dict[Item, Options]:
        """Return the items to work on, each with the options that it has in place of the batch's."""
        return {item: {} for item in items}

    def schedule(
        self, execute: Executor, options: dict[str, Any], out_dir: str | None, force: bool
    ) -> Executor:
        """Return what is to run the tasks. It may take over some of the `options`, and remove those."""
        return execute

    def is_done(self, task: "Task", earlier: Receipt, claim: Receipt) -> bool:
        """Say whether the output, which is as `earlier` left it, needs no more work."""
        return earlier.same_work(claim)

    def may_replace(
        self, task: "Task", earlier: Receipt | None, claim: Receipt, usual: Callable[[], bool]
    ) -> bool:
        """Say whether the job may replace its output, or raise. `usual` goes by --force and the receipt."""
        return usual()

    def completed(self, receipt: Receipt, output: str) -> Receipt:
        """Return the receipt with what else is to be known of the output."""
        return receipt

    def conclude(self, tasks: Sequence["Task"], options: Options) -> dict[str, str]:
        """Return the differences that only the whole batch can show."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Task:
    """Locations and options only: whoever performs it reads and writes the storage itself."""

    verb: Verb
    source: str
    output: str | None  # None leaves the place to the job, and keeps no receipt
    receipt: str | None = None
    options: dict[str, Any]
    recorded_options: dict[str, Any] = field(default_factory=dict)  # as a receipt holds them
    needed_by: str | None = None  # another item of the batch, which reads what is now at `output`
    scope: Scope | None = None  # the archives that may need that, if the batch has looked
    needs_whole: bool = False  # a search found the source, so a part of a model is refused
    in_run: bool = False  # the source belongs to a training run
    force: bool
    threads: int

    def failure(self, error: str) -> Failure:
        source = redact(self.source)
        return Failure(source, redact(error if source in error else f"{source}: {error}"))
