"""Calibrating a language model, for the verbs that need its statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from weightsmith.core.errors import UsageError
from weightsmith.core.extras import require_extra
from weightsmith.core.parallel import core_count
from weightsmith.formats.statistics import Statistics, open_statistics, statistics_in
from weightsmith.formats.table import GGUF
from weightsmith.shrink.coverage import Calibrated
from weightsmith.sources.pretrained import Pretrained
from weightsmith.steps.evaluate import Runner, require_llama, require_runs_on_text
from weightsmith.storage.locations import Location, label_of
from weightsmith.storage.needs import Confirm, Needs
from weightsmith.storage.outputs import Output
from weightsmith.text.corpus import Corpus
from weightsmith.text.windows import EVALUATED_TOKENS


@dataclass(frozen=True)
class CalibrationSource:
    """What the user gave to calibrate on. If nothing is to be calibrated, the text is only for evaluation."""

    text: Location | None
    blend: bool | None
    calibration: Location | None
    no_calibration: bool
    imatrix: Location | None = None

    def __post_init__(self) -> None:
        if self.no_calibration and self.calibration is not None:
            raise UsageError("--no-calibration contradicts --calibration. Give one.")
        if self.imatrix is not None and (self.no_calibration or self.calibration is not None):
            raise UsageError("--imatrix takes the place of --calibration and --no-calibration. Give one.")
        if self.blend and (self.text is None or not self.calibrates):
            raise UsageError(
                "--blend adds the model's own samples to --text, in place of --calibration, --imatrix "
                "or --no-calibration."
            )

    @property
    def has_hessians(self) -> bool:
        return self.imatrix is None and not self.no_calibration

    @property
    def calibrates(self) -> bool:
        return self.has_hessians and self.calibration is None

    @property
    def fitted_on(self) -> Corpus:
        return Corpus(self.text, self.blend).split()[0] if self.calibrates else Corpus()

    @property
    def held_out(self) -> Corpus:
        return Corpus(self.text).split()[1] if self.calibrates or self.text is None else Corpus(self.text)

    def to_evaluate(self, has_budget: bool) -> Corpus:
        """Return what a result is run on. Samples are slow to write, so a mere report takes fewer."""
        return self.held_out if has_budget or self.text else Corpus(tokens=EVALUATED_TOKENS // 2)

    @contextmanager
    def statistics(
        self, pretrained: Pretrained, output: Output, runner: Runner, confirm: Confirm
    ) -> Iterator[tuple[Statistics, str | None]]:
        """Yield each layer's statistics, and a label of their source for the report.

        It calls `confirm` with what that will take, before any long work.
        """
        if self.calibrates:
            with calibrated_on(self.fitted_on, pretrained, output, runner, confirm) as done:
                yield statistics_in(done.parts, done.identities, pretrained.model), done.data
        elif self.calibration is not None:
            statistics = open_statistics(self.calibration, pretrained.model)
            confirm(Needs())
            yield statistics, label_of(self.calibration)
        else:
            confirm(Needs())
            yield Statistics("", {}), None if self.imatrix is None else label_of(self.imatrix)


@contextmanager
def calibrated_on(
    corpus: Corpus, pretrained: Pretrained, output: Output, runner: Runner, confirm: Confirm, copies: int = 1
) -> Iterator[Calibrated]:
    """Yield statistics that lie beside the `output` meanwhile. If this is cut short, the next run resumes."""
    device, threads = runner.device, core_count(runner.threads)
    if pretrained.model.format is GGUF:
        require_llama("Calibrating a GGUF file", runner)
        from weightsmith.llama.calibration import calibrate_gguf

        with calibrate_gguf(pretrained.model, corpus, output.path, device, threads, confirm, copies) as done:
            yield done
        return
    require_runs_on_text(pretrained)
    require_extra("torch", "Calibrating on text")
    from weightsmith.torch.calibration.pretrained import calibrate_pretrained
    from weightsmith.torch.pretrained import builder_for

    with (
        builder_for(pretrained, runner.trust_remote_code) as builder,
        calibrate_pretrained(builder, corpus, output.path, device, threads, confirm, copies) as done,
    ):
        yield done
