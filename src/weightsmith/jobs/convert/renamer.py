"""Applying rename rules: match every tensor, check that no layer lacks one, then reshape and order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

from weightsmith.core.errors import InputError
from weightsmith.core.joined import JoinedTensor, split
from weightsmith.core.patterns import matches
from weightsmith.core.strided import transpose
from weightsmith.core.tensor import Tensor
from weightsmith.jobs.convert.rules import RenameRules, Rule
from weightsmith.jobs.convert.templates import Blanks, Template
from weightsmith.jobs.convert.wrappers import Tensors

Numbers: TypeAlias = tuple[int, ...]
# How many layers a stack has, by the stack and the numbers of the layers that it lies in.
Depths: TypeAlias = dict[tuple[str, Numbers], int]

_MOST_SHOWN = 5


@dataclass(frozen=True)
class _Use:
    """One application of a rule."""

    place: int  # of the rule in its file
    blanks: Blanks
    numbers: Numbers  # of the layer, outermost first


def apply_rules(rules: RenameRules, tensors: Tensors) -> tuple[Tensors, list[str]]:
    """Return the tensors under their new names and in their new order, and the names that were dropped."""
    dropped = [name for name in tensors if any(matches(pattern, name) for pattern in rules.drops)]
    gone = set(dropped)
    kept = {name: tensor for name, tensor in tensors.items() if name not in gone}
    uses = _match(rules, kept)
    if missing := _some(_missing(rules.rules, uses, kept)):
        raise InputError(
            f"the rules in {rules.label} need {missing}, which the checkpoint lacks. If the model has no "
            "such tensor, give its rule `optional = true`."
        )
    renamed: Tensors = {}
    origins: dict[str, str] = {}
    for use in _in_order(rules.rules, uses):
        rule = rules.rules[use.place]
        names = [source.fill(use.blanks) for source in rule.sources]
        for target, tensor in zip(rule.targets, _reshape(rule, names, kept), strict=True):
            name = target.fill(use.blanks)
            if name in renamed:
                raise InputError(
                    f"the rules in {rules.label} map both {origins[name]!r} and {names[0]!r} to {name!r}. "
                    "Give each a name of its own, or drop one."
                )
            renamed[name], origins[name] = tensor, names[0]
    return renamed, dropped


def _match(rules: RenameRules, names: Iterable[str]) -> list[_Use]:
    """Give each name to the first rule that covers it."""
    templates = [(place, source) for place, rule in enumerate(rules.rules) for source in rule.sources]
    # Generated files have a rule for each tensor, which are looked up rather than tried in turn.
    exact = {source.text: place for place, source in reversed(templates) if not source.keys}
    general = [(place, source) for place, source in templates if source.keys]
    uses: dict[object, _Use] = {}
    uncovered = []
    for name in names:
        found = _first_match(name, general, exact.get(name))
        if found is None:
            uncovered.append(name)
            continue
        place, blanks = found
        numbers = tuple(int(blanks[key]) for key in rules.rules[place].sources[0].stacks)
        uses[place, frozenset(blanks.items())] = _Use(place, blanks, numbers)
    if uncovered:
        raise InputError(
            f"no rule in {rules.label} covers {_some(uncovered)}. Add a rule for each, or narrow the tensors "
            "with --key or --exclude."
        )
    return list(uses.values())


def _first_match(
    name: str, general: Sequence[tuple[int, Template]], exact_place: int | None
) -> tuple[int, Blanks] | None:
    for place, source in general:
        if exact_place is not None and place > exact_place:
            break
        if (blanks := source.match(name)) is not None:
            return place, blanks
    return None if exact_place is None else (exact_place, {})


def _missing(rules: Sequence[Rule], uses: Sequence[_Use], tensors: Tensors) -> Iterator[str]:
    """Yield the names that a join lacks, and those that one layer of a stack has and another lacks."""
    depths: Depths = defaultdict(lambda: 1)
    # For each rule and each filling of its wildcards, the layers that have such a tensor.
    found: list[dict[tuple[tuple[str, str], ...], set[Numbers]]] = [defaultdict(set) for _ in rules]
    for use in uses:
        sources = rules[use.place].sources
        yield from (name for source in sources if (name := source.fill(use.blanks)) not in tensors)
        found[use.place][sources[0].wildcards(use.blanks)].add(use.numbers)
        for level, stack in enumerate(sources[0].stacks_for(use.blanks)):
            key = stack, use.numbers[:level]
            depths[key] = max(depths[key], use.numbers[level] + 1)
    for rule, fillings in zip(rules, found, strict=True):
        if rule.optional:
            continue
        source = rule.sources[0]
        for wildcards, layers in (fillings or {(): set()}).items():
            for numbers in _layers(source.stacks_for(dict(wildcards)), depths):
                name = source.fill(dict([*wildcards, *zip(source.stacks, map(str, numbers), strict=True)]))
                if numbers not in layers and name not in tensors:  # an earlier rule may have taken it
                    yield name


def _layers(stacks: Sequence[str], depths: Depths, outer: Numbers = ()) -> Iterator[Numbers]:
    if not stacks:
        yield outer
        return
    for number in range(depths[stacks[0], outer]):
        yield from _layers(stacks[1:], depths, (*outer, number))


def _in_order(rules: Sequence[Rule], uses: Iterable[_Use]) -> list[_Use]:
    """Sort the uses by rule, but go through a run of rules for one stack once for each layer."""
    runs: list[list[int]] = []  # for each rule, the place at which its run starts, at each level
    previous: list[str] = []
    for place, rule in enumerate(rules):
        stacks = list(rule.sources[0].stacks.values())
        runs.append([runs[-1][n] if previous[n : n + 1] == [s] else place for n, s in enumerate(stacks)])
        previous = stacks

    def position(use: _Use) -> list[tuple[int, int]]:
        return [*zip(runs[use.place], use.numbers, strict=True), (use.place, 0)]

    return sorted(uses, key=position)


def _reshape(rule: Rule, names: Sequence[str], tensors: Tensors) -> list[Tensor]:
    """Return a tensor for each target. Transposing comes last, so `axis` counts the source's axes."""
    parts = [tensors[name] for name in names]
    if len(rule.sources) == len(rule.targets) and rule.transpose is False:
        return parts
    first = parts[0]
    described = " and ".join(
        f"{name!r} ({tensors[name].dtype} {list(tensors[name].shape)})" for name in names
    )
    if len(rule.sources) != len(rule.targets):
        if not -first.ndim <= rule.axis < first.ndim:
            raise InputError(f"{described} has no axis {rule.axis}. Correct the rule's `axis`.")
        axis = rule.axis % first.ndim
        parts = [_join(parts, axis, described)] if len(parts) > 1 else _split(first, rule, axis, described)
    if rule.transpose is False:
        return parts
    axes = (1, 0) if rule.transpose is True else rule.transpose
    if len(axes) != first.ndim:
        raise InputError(
            f"{described} cannot be transposed to {list(axes)}. List all its axes in `transpose`."
        )
    return [transpose(part, axes) for part in parts]


def _join(parts: Sequence[Tensor], axis: int, described: str) -> Tensor:
    if len({(part.dtype, part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise InputError(f"{described} cannot be joined on axis {axis}: dtypes and other axes must agree.")
    return JoinedTensor(parts, axis)


def _split(tensor: Tensor, rule: Rule, axis: int, described: str) -> list[Tensor]:
    length, total = tensor.shape[axis], sum(rule.shares)
    if any(length * share % total for share in rule.shares):
        raise InputError(
            f"{described} does not split on axis {axis} in the shares {list(rule.shares)}. "
            "Correct the rule's `axis` or `shares`."
        )
    return split(tensor, [length * share // total for share in rule.shares], axis)


def _some(names: Iterable[str]) -> str:
    """List the first few names. There may be no end to them, as after a stray layer 999999999."""
    first = list(islice(names, _MOST_SHOWN + 1))
    return ", ".join(map(repr, first[:_MOST_SHOWN])) + (" and more" if len(first) > _MOST_SHOWN else "")
