"""Which files of an update are new to the served model."""

from collections import Counter
from collections.abc import Collection, Sequence

from pipeline.config import Config
from pipeline.config.settings import asked_for, model_settings
from pipeline.errors import UserError
from pipeline.runs import digests
from pipeline.runs.ledger import Entry, InputFile, RowHashes
from pipeline.runs.run import Run
from pipeline.runtime import files
from pipeline.runtime.console import say

# A day that failed one of these is broken in itself, and stays so among other days.
LASTING_FAULTS = {"label", "fields", "scores"}
MIN_MARKS = 8


def find(
    run: Run, parent: Entry, config: Config, force: bool, beam_args: Sequence[str]
) -> list[InputFile]:
    """The config's files, less those that `parent` has learned or that were turned away."""
    inputs = digests.identify(digests.input_paths(asked_for(config)), run.folder.workdir, beam_args)
    learned = run.learned(parent)
    owners = {file.content: entry for entry, file in learned if file.rows != 0}
    empty = [(entry, file) for entry, file in learned if file.rows == 0]
    new: dict[str | None, InputFile] = {}
    skipped: dict[str, list[str]] = {}
    for file in (file for file in inputs if file.split == "train"):
        # All files with no rows hold the same, and yet today's is not yesterday's.
        same = (e for e, old in empty if old.content == file.content and old.has_path_of(file))
        if owner := owners.get(file.content) or next(same, None):
            skipped.setdefault(f"already learned by {run.name_of(owner)}", []).append(file.path)
        elif first := new.get(file.content):
            skipped.setdefault(f"the same as {first.path}", []).append(file.path)
        else:
            new[file.content] = file
    passed = [file for _, file in learned]
    for entry, reason in _turned_away(run, parent, config):
        passed += entry.training_files
        again = [old.content for old in entry.training_files if old.content in new]
        if not again or _has_correction(entry, new.values()):
            continue
        if len(again) < len(new):
            skipped.setdefault(reason, []).extend(new.pop(content).path for content in again)
        elif run.withdrawn_version(entry) and not force:
            raise UserError(
                f"nothing was learned: these logs are {reason}. Correct them, or add --force to "
                "learn them as they are"
            )
    for reason, paths in skipped.items():
        say("update", f"skipping {_listed(paths)}: {reason}")
    fresh = [_with_learned_lines(file, passed) for file in new.values()]
    return fresh and fresh + [file for file in inputs if file.split != "train"]


def _turned_away(run: Run, parent: Entry, config: Config) -> list[tuple[Entry, str]]:
    """Updates that left the parent's line and were rolled back, or withheld for their data.

    Of several that were rolled back together, only the first is to blame.
    """
    line, turned_away = {entry.id for entry in run.lineage(parent)}, []
    for entry in run.entries():
        if entry.parent not in line or entry.id in line:
            continue
        same_settings = model_settings(entry.asked) == model_settings(asked_for(config))
        if run.withdrawn_version(entry) and same_settings:
            turned_away.append((entry, f"those of {run.name_of(entry)}, which was rolled back"))
        elif faults := LASTING_FAULTS & entry.faults.keys():
            turned_away.append((entry, f"withheld before, since {entry.faults[min(faults)]}"))
    return turned_away


def _has_correction(entry: Entry, new: Collection[InputFile]) -> bool:
    """Whether one of the entry's files has been rewritten. The others then get another chance."""
    pairs = ((old, file) for old in entry.training_files for file in new)
    return any(old.has_path_of(file) and old.content != file.content for old, file in pairs)


def _with_learned_lines(file: InputFile, passed: list[InputFile]) -> InputFile:
    """Of a file that has grown since it was learned or turned away, only the new lines count."""
    shorter = {(old.size, old.content): old.last_line for old in passed if old.rows != 0}
    sizes = {size for size, _ in shorter if size < file.size}
    prefixes = files.prefix_digests(file.path, sizes)
    if lines := max((shorter.get(prefix) or 0 for prefix in prefixes), default=0):
        say("update", f"{file.path} has grown: skipping the {lines:,} lines that it had before")
    return file.model_copy(update={"learned_lines": lines})


def has_same_rows(entry: Entry, parsed: list[InputFile]) -> bool:
    """Whether the files are the entry's in another format."""
    ours, theirs = (
        [(file.rows, file.marks.total) for file in each if file.split == "train"]
        for each in (parsed, entry.inputs)
    )
    return ours == theirs and all(total for _, total in ours)


def check_rows_are_new(run: Run, parent: Entry, parsed: list[InputFile]) -> None:
    """Refuse a file that holds rows of a learned one: an edited, joined or re-sorted copy."""
    learned = [(f"which {run.name_of(entry)} learned", file) for entry, file in run.learned(parent)]
    known = _Known()
    for whose, file in learned:
        known.add(file, whose)
    for file in (file for file in parsed if file.split == "train"):
        earlier = [
            (whose, old) for whose, old in learned if old.has_path_of(file) and old.rows != 0
        ]
        if holder := known.sharing_rows_with(file):
            raise _counting_twice(f"{file.path} holds rows of {holder}")
        if earlier and not file.learned_lines:
            whose, old = earlier[-1]
            if not _comparable(old.marks):
                doubt = "has changed" if old.content else "was touched or copied since"
                raise _counting_twice(f"{file.path}, {whose}, {doubt} and may hold the same rows")
            say("update", f"{file.path} was learned before, but now holds other rows")
        known.add(file, "which is also given")


def _counting_twice(problem: str) -> UserError:
    return UserError(
        f"nothing was learned: {problem}. They would count twice, and be among the held-out rows "
        "too. Leave the file out, roll back to before it, or add --force"
    )


def _comparable(marks: RowHashes) -> bool:
    return max(len(marks.ordered), len(marks.unordered)) >= MIN_MARKS


class _Known:
    """Files, found by their marks."""

    def __init__(self) -> None:
        self.files: list[tuple[str, RowHashes]] = []
        self.holders: dict[int, list[int]] = {}

    def add(self, file: InputFile, whose: str) -> None:
        for mark in file.marks.ordered + file.marks.unordered:
            self.holders.setdefault(mark, []).append(len(self.files))
        self.files.append((f"{file.path}, {whose}", file.marks))

    def sharing_rows_with(self, file: InputFile) -> str | None:
        ordered, unordered = (
            Counter(holder for mark in marks for holder in self.holders.get(mark, ()))
            for marks in (file.marks.ordered, file.marks.unordered)
        )
        for holder in ordered | unordered:
            name, marks = self.files[holder]
            # Single rows do recur from day to day, so most of those have to match.
            most = max(0.75 * len(marks.unordered), MIN_MARKS)
            if ordered[holder] >= 2 or unordered[holder] >= most:
                return name
        return None


def _listed(paths: list[str]) -> str:
    return paths[0] + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")
