"""Whatever a user does, in whatever order, nothing goes without --force and `verify` keeps its promise.

That promise is that a model can be unpacked until the user removes that very model.

A new verb is one more rule, and a new way to be stopped is one more member of STOPS.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import weightsmith as ws
from tests.archive.models import contents, saved, tuned
from tests.codecs.shapes import normal
from tests.interruptions import interrupted_at, killed_at
from weightsmith.sources.chains import open_archive

WEIGHTS = {"fc.weight": normal((48, 48))}
ORIGINALS = ["store/a.safetensors", "store/b.safetensors", "store/c"]
RUN = "store/run"
FOLDERS = st.sampled_from(["packed", "packed/inner", "store", "store/c", "elsewhere"])
BITS = st.sampled_from([None, None, 5, 6])
PICKS = st.integers(0, 11)  # an index into whatever is there at the time


def finish(job):
    with suppress(ws.WeightsmithError):
        job()


def interrupt(step, job):
    with interrupted_at(step):
        finish(job)


STOPS = st.just(finish) | st.builds(partial, st.sampled_from([interrupt, killed_at]), st.integers(0, 15))


def delete(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def files_in(folder):
    """But for receipts, which are the batch's to change, and the hidden scratch of a run that was killed."""
    return {name: data for name, data in contents(folder).items() if data and "/." not in f"/{name}"}


def weights_in(path):
    return set(map(contents, [Path(path)] if os.path.isfile(path) else Path(path).rglob("*.safetensors")))


def pick(choices, number):
    return choices[number % len(choices)]


class User(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = tempfile.TemporaryDirectory()
        self.root = Path(self.scratch.name, "world").resolve()
        for seed, name in enumerate(ORIGINALS):
            path = self.root / name
            saved(tuned(WEIGHTS, seed), path if path.suffix else path / "model.safetensors")
        (self.root / "store/c/config.json").write_text("{}")
        self.steps = 0
        self.vouched = set()  # the bytes of each model that `verify --against` has passed
        self.closed = None  # the name of a folder that the next job cannot read
        self.train()

    def teardown(self):
        self.scratch.cleanup()

    def originals(self):
        return [self.root / name for name in ORIGINALS if (self.root / name).exists()]

    def archives(self):
        found = (Path(top, name) for top, _, names in os.walk(self.root, followlinks=True) for name in names)
        return sorted(path for path in found if path.suffix == ".wsz")

    def train(self):
        self.steps += 1
        for folder in (self.root / RUN / f"checkpoint-{self.steps}", self.root / RUN):
            (folder / "model.safetensors").unlink(missing_ok=True)
            saved(tuned(WEIGHTS, 10 * self.steps + len(folder.name)), folder / "model.safetensors")
            (folder / "config.json").write_text("{}")
        self.first = files_in(self.root)

    def models(self):
        """The models in each archive that unpacks, once all that is left is brought together."""
        with tempfile.TemporaryDirectory(dir=self.scratch.name) as scratch:
            copies = {path: shutil.copy(path, f"{scratch}/{n}.wsz") for n, path in enumerate(self.archives())}
            for number, original in enumerate(self.originals()):
                ws.pack(original, f"{scratch}/original-{number}.wsz", threads=1)
            found = {path: set() for path in copies}
            for path, copy in copies.items():
                with suppress(ws.WeightsmithError):
                    found[path] = weights_in(ws.unpack(copy, f"{copy}.out/", threads=1).output)
        return found

    def do(self, job, stop, given_up=()):
        """Run a job, by which the user gives up the models in some archives."""
        if self.vouched and given_up:
            models = self.models()
            self.vouched -= {model for path in given_up for model in models.get(path, ())}
        scandir, closed, self.closed = os.scandir, self.closed, None
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                os, "scandir", lambda path: scandir("" if str(path).endswith(f"/{closed}") else path)
            )
            stop(job)

    def sound(self):
        """The hashes of the files in each archive that unpacks."""
        found = {}
        for path in self.archives():
            with suppress(ws.WeightsmithError):
                ws.verify(path, threads=1)
                found[path] = [file.hash for file in open_archive(path).index.files]
        return found

    def run(self, job, stop, force, targets, given_up):
        """Any job may be refused or stopped. None may lose a file unless forced, or leave a part of one."""
        before, sound = files_in(self.root), self.sound()
        self.do(partial(job, force=force, threads=1), stop, given_up if force else ())
        after = files_in(self.root)
        assert before.keys() <= after.keys()
        for name in (name for name in after if after[name] != before.get(name)):
            assert force or name not in before
            assert name.endswith(".wsz")
            assert after[name].endswith(b"WSZ.")
        self.assert_others_unpack(sound, targets)

    def assert_others_unpack(self, sound, targets):
        now = self.sound()
        assert all(now.get(path) == hashes for path, hashes in sound.items() if path not in targets)

    @precondition(archives)
    @rule(archive=PICKS, stop=STOPS)
    def remove(self, archive, stop):
        archive, sound = pick(self.archives(), archive), self.sound()
        self.do(partial(ws.remove, archive, threads=1), stop, [archive])
        self.assert_others_unpack(sound, [archive])

    @precondition(originals)
    @rule(source=PICKS, base=st.none() | PICKS, folder=FOLDERS, bits=BITS, force=st.booleans(), stop=STOPS)
    def pack(self, source, base, folder, bits, force, stop):
        base = None if base is None else pick(self.originals() + self.archives(), base)
        source = pick(self.originals(), source)
        target = self.root / folder / f"{source.name}.wsz"
        self.run(partial(ws.pack, source, target, base=base, bits=bits), stop, force, [target], [target])

    @rule(runs=st.lists(st.tuples(BITS, STOPS, st.booleans(), st.booleans()), min_size=1, max_size=3))
    def pack_the_store(self, runs):
        """Several times on end, as what one run leaves is what the next is misled by."""
        store, packed = self.root / "store", self.root / "packed"
        for bits, stop, force, auto_base in runs:
            names = [path.relative_to(store).as_posix().removesuffix(".wsz") for path in store.rglob("*")]
            job = partial(ws.run_batch, "pack", store, packed, bits=bits, auto_base=auto_base)
            targets = [packed / f"{name}.wsz" for name in (*names, "run/top-level")]
            self.run(job, stop, force, targets, targets if bits else ())

    @rule(keeps_last=st.booleans())
    def pack_the_run_and_train_on(self, keeps_last):
        run, packed = self.root / RUN, self.root / "packed/run"
        ws.run_batch("pack", run, packed, auto_base=True, threads=1)
        if ws.run_batch("verify", packed, against=run, threads=1).passed:
            self.vouched |= weights_in(run)
            for checkpoint in sorted(run.glob("checkpoint-*"))[: -1 if keeps_last else None]:
                delete(checkpoint)
            self.train()

    @precondition(archives)
    @rule(archive=PICKS, leaves_link=st.booleans())
    def rename_a_folder(self, archive, leaves_link):
        folder = pick(self.archives(), archive).parent
        if not folder.is_relative_to(self.root / "store") and not folder.is_symlink():
            self.steps += 1
            if leaves_link:  # to another disk
                folder.symlink_to(folder.rename(self.root.with_name(f"disk-{self.steps}")))
            else:
                folder.rename(folder.with_name(f"renamed-{self.steps}"))

    @rule(name=st.sampled_from(["inner", "run", "elsewhere"]))
    def close_a_folder(self, name):
        self.closed = name

    @precondition(archives)
    @rule(archive=PICKS, folder=FOLDERS)
    def move(self, archive, folder):
        archive = pick(self.archives(), archive)
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        if not (self.root / folder / archive.name).exists():
            archive.rename(self.root / folder / archive.name)

    @precondition(archives)
    @rule(then_delete=st.booleans())
    def verify(self, then_delete):
        for archive in self.archives():
            self.verify_one(archive, then_delete)

    def verify_one(self, archive, then_delete):
        for original in self.originals():
            try:
                report = ws.verify(archive, against=original, threads=1)
            except ws.WeightsmithError:
                continue
            if report.passed:
                # One who reads the report deletes all the originals that it does not say are needed.
                kept = [archive, *map(Path, report.bases)]
                others = [o for o in self.originals() if not any(path.is_relative_to(o) for path in kept)]
                self.assert_comes_back(original, partial(ws.unpack, archive), {original, *others})
                self.vouched |= weights_in(original)
                if then_delete:
                    delete(original)

    @precondition(lambda self: (self.root / "packed").exists())
    @rule()
    def verify_the_store(self):
        store, packed = self.root / "store", self.root / "packed"
        if ws.run_batch("verify", packed, self.root.with_name("verdicts"), against=store, threads=1).passed:
            self.assert_comes_back(store, partial(ws.run_batch, "unpack", packed), {store})

    def assert_comes_back(self, original, unpack, deleted):
        """Deleting is tried out, and then undone."""
        expected = contents(original)
        with tempfile.TemporaryDirectory(dir=self.scratch.name) as scratch:
            moved = {path: path.rename(Path(scratch, path.name)) for path in deleted}
            unpack(out := Path(scratch, "out"), threads=1)
            back = contents(out)
            assert expected.items() <= back.items() if out.is_dir() else expected == back
            for path, away in moved.items():
                away.rename(path)

    @invariant()
    def what_was_vouched_for_can_be_unpacked(self):
        assert not self.vouched or self.vouched <= set().union(*self.models().values())

    @invariant()
    def no_original_changes(self):
        now = files_in(self.root).items()
        assert all(name.endswith(".wsz") or self.first.get(name, data) == data for name, data in now)


TestUser = User.TestCase
TestUser.settings = settings(max_examples=30, stateful_step_count=10, phases=[Phase.generate])
