"""Three kinds of Beam step: run once, fan out into tasks, and map over tasks.

Each step is a single ParDo. Tasks are numbered, so that lost or repeated results are detected.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import apache_beam as beam
from apache_beam.pvalue import AsList, AsSingleton, PCollection, TaggedOutput

from pipeline.errors import UserError

Function = Callable[..., Any]


class SideInput(NamedTuple):
    """The result of a step. A later step that takes it as an argument receives its value."""

    view: Any
    unpack: Function


class NumberedTask(NamedTuple):
    number: int
    total: int
    value: Any


class Flow:
    """Builds a Beam pipeline from plain functions.

    Beam takes about 15 ms to build a ParDo. Its composite transforms contain several each, so
    building them would take longer than running a small job.
    """

    def __init__(self, pipeline: beam.Pipeline) -> None:
        self.start = pipeline | beam.Impulse()
        self.numbers = itertools.count(1)

    def once(self, function: Function, *arguments: Any) -> SideInput:
        """Call `function(*arguments)` on one worker."""
        return SideInput(
            AsSingleton(self.start | self._step(_once, function, arguments)), itemgetter(0)
        )

    def spread(self, function: Function, *arguments: Any) -> PCollection:
        """Distribute the tasks that `function(*arguments)` yields over the workers."""
        step = self._step(_spread, function, arguments).with_output_types(tuple[int, Any])
        return self.start | step | f"{step.label}: spread" >> beam.GroupByKey()

    def each(self, function: Function, tasks: PCollection, *arguments: Any) -> SideInput:
        """Call `function(task, *arguments)` for each task, and list the results in task order."""
        return SideInput(AsList(tasks | self._step(_each, function, arguments)), _ordered_results)

    def each_merged(
        self, function: Function, merge: Function, tasks: PCollection, *arguments: Any
    ) -> tuple[SideInput, SideInput]:
        """Like `each` for a function that returns pairs: merge the firsts, and list the seconds."""
        step = self._step(_each_merged, function, arguments)
        seconds, firsts = tasks | step.with_outputs("first", main="rest")
        merged = firsts | f"{step.label}: merge" >> beam.CombinePerKey(merge)
        return SideInput(AsList(merged), _merged_value), SideInput(
            AsList(seconds), _ordered_results
        )

    def _step(self, wrapper: Function, function: Function, arguments: tuple[Any, ...]) -> Any:
        unpackers = [each.unpack if isinstance(each, SideInput) else None for each in arguments]

        def process(element, *given):  # type: ignore[no-untyped-def]  # Beam reads annotations
            pairs = zip(unpackers, given, strict=True)
            return wrapper(element, function, [unpack(a) if unpack else a for unpack, a in pairs])

        step = beam.FlatMap(
            process, *(a.view if isinstance(a, SideInput) else a for a in arguments)
        )
        step.label = f"{next(self.numbers)} {function.__name__}"
        return step


def _once(_: bytes, function: Function, arguments: list[Any]) -> Iterator[Any]:
    yield (function(*arguments),)


def _spread(
    _: bytes, function: Function, arguments: list[Any]
) -> Iterator[tuple[int, NumberedTask]]:
    tasks = list(function(*arguments))
    return ((number, NumberedTask(number, len(tasks), task)) for number, task in enumerate(tasks))


def _each(
    grouped: tuple[int, Iterable[NumberedTask]], function: Function, arguments: list[Any]
) -> list[NumberedTask]:
    task = next(iter(grouped[1]))
    return [task._replace(value=function(task.value, *arguments))]


def _each_merged(grouped: Any, function: Function, arguments: list[Any]) -> Iterator[Any]:
    [part] = _each(grouped, function, arguments)
    yield TaggedOutput("first", (0, part.value[0]))
    yield part._replace(value=part.value[1])


def _merged_value(merged: list[tuple[int, Any]]) -> Any:
    return merged[0][1] if merged else None


def _ordered_results(parts: list[NumberedTask]) -> list[Any]:
    """Return the results in task order, after checking that each task has exactly one."""
    parts = sorted(parts, key=itemgetter(0))
    if parts and [part.number for part in parts] != list(range(parts[0].total)):
        raise UserError(
            f"the Beam runner gave {len(parts)} results for {parts[0].total} parts, so nothing "
            "was written. Use another runner"
        )
    return [part.value for part in parts]
