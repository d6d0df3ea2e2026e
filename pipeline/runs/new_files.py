"""Finds the input files of an update that the served model has not learned."""

from collections import Counter
from collections.abc import Collection, Sequence

from pipeline.config import Config
from pipeline.config.settings import explicit_settings, model_settings
from pipeline.errors import UserError
from pipeline.runs import digests
from pipeline.runs.ledger import Entry, InputFile, RowHashes
from pipeline.runs.run import Run
from pipeline.runtime import files
from pipeline.runtime.console import say

# Logs that failed one of these checks are bad in themselves, so later updates skip them too. After
# the check `model` they do as long as the settings, which may have been the cause, are the same.
PERMANENT_FAULTS = {"label", "fields", "scores"}
MIN_HASHES = 8  # a smaller sketch could match by chance
MIN_SHARED_WINDOWS = 2  # new data practically never repeats a window of consecutive rows
MIN_SHARED_ROW_SHARE = 0.75  # single rows do recur from day to day, so most must match


def find(
    run: Run, parent: Entry, config: Config, force: bool, beam_args: Sequence[str]
) -> list[InputFile]:
    """Return the config's files, except those that were learned, withheld or rolled back.

    Withheld files are returned if nothing else is new, so that a retry is checked again.
    """
    inputs = digests.identify(
        digests.input_paths(explicit_settings(config)), run.folder.workdir, beam_args
    )
    learned = run.learned(parent)
    learned_by = {file.content: entry for entry, file in learned if file.rows != 0}
    if force and len(inputs) == 1 and withheld_days(learned, inputs[0]):
        learned_by.pop(inputs[0].content, None)  # so that the days it was missing are learned
    empty = [(entry, file) for entry, file in learned if file.rows == 0]
    new: dict[str | None, InputFile] = {}
    skipped: dict[str, list[str]] = {}
    for file in (file for file in inputs if file.split == "train"):
        # All empty files have the same content, so they are told apart by path.
        same = (e for e, old in empty if old.content == file.content and old.has_path_of(file))
        if owner := learned_by.get(file.content) or next(same, None):
            skipped.setdefault(f"already learned by {run.name_of(owner)}", []).append(file.path)
        elif first := new.get(file.content):
            skipped.setdefault(f"the same as {first.path}", []).append(file.path)
        else:
            new[file.content] = file
    processed = [file for _, file in learned]
    for entry, reason in _rejected_updates(run, parent, config):
        processed += entry.training_files
        repeated = [old.content for old in entry.training_files if old.content in new]
        if not repeated or _has_correction(entry, new.values()):
            continue
        if len(repeated) < len(new):
            skipped.setdefault(reason, []).extend(new.pop(content).path for content in repeated)
        elif run.withdrawn_version(entry) and not force:
            raise UserError(
                f"nothing was learned: these logs are {reason}. Correct them, or add --force to "
                "learn them as they are"
            )
    for reason, paths in skipped.items():
        say("update", f"skipping {_listed(paths)}: {reason}")
    fresh = [_with_learned_lines(file, processed) for file in new.values()]
    if not fresh:
        return []
    return fresh + [file for file in inputs if file.split != "train"]


def _rejected_updates(run: Run, parent: Entry, config: Config) -> list[tuple[Entry, str]]:
    """Return the updates off the parent's lineage that were rolled back or withheld, and why.

    Of several updates that were rolled back together, only the first is returned.
    """
    lineage = {entry.id for entry in run.lineage(parent)}
    rejected = []
    for entry in run.entries():
        if entry.parent not in lineage or entry.id in lineage:
            continue
        same_settings = model_settings(entry.asked) == model_settings(explicit_settings(config))
        lasting = PERMANENT_FAULTS | {"model"} if same_settings else PERMANENT_FAULTS
        if run.withdrawn_version(entry) and same_settings:
            rejected.append((entry, f"those of {run.name_of(entry)}, which was rolled back"))
        elif faults := lasting & entry.faults.keys():
            rejected.append((entry, f"withheld before, since {entry.faults[min(faults)]}"))
    return rejected


def _has_correction(entry: Entry, new: Collection[InputFile]) -> bool:
    """Return whether one of the entry's files was rewritten, in which case all are retried."""
    pairs = ((old, file) for old in entry.training_files for file in new)
    return any(old.has_path_of(file) and old.content != file.content for old, file in pairs)


def _with_learned_lines(file: InputFile, processed: list[InputFile]) -> InputFile:
    """Set `learned_lines` if the file is an already processed one with lines appended."""
    shorter = {(old.size, old.content): old.last_line for old in processed if old.rows != 0}
    sizes = {size for size, _ in shorter if size < file.size}
    prefixes = files.prefix_digests(file.path, sizes)
    if lines := max((shorter.get(prefix) or 0 for prefix in prefixes), default=0):
        say("update", f"{file.path} has grown: skipping the {lines:,} lines that it had before")
    return file.model_copy(update={"learned_lines": lines})


def withheld_days(learned: list[tuple[Entry, InputFile]], file: InputFile) -> set[int]:
    """Return the days that were withheld from a file of this path or content, and still are."""
    earlier = _earlier_copies(learned, file)
    withheld = {day for old in earlier for day in old.withheld_days}
    return withheld - {day for old in earlier for day in old.days}


def with_learned_days(run: Run, parent: Entry, file: InputFile) -> InputFile:
    """Set `learned_days` if a parsed file brings withheld days again, beside learned ones."""
    learned = run.learned(parent)
    if file.learned_lines or not withheld_days(learned, file) & set(file.days):
        return file
    days = {day for old in _earlier_copies(learned, file) for day in old.days} & set(file.days)
    return file.model_copy(update={"learned_days": sorted({*days, *file.learned_days})})


def _earlier_copies(learned: list[tuple[Entry, InputFile]], file: InputFile) -> list[InputFile]:
    return [old for _, old in learned if old.has_path_of(file) or old.content == file.content]


def has_same_rows(entry: Entry, parsed: list[InputFile]) -> bool:
    """Return whether the files hold the same rows as the entry's, in any format."""
    ours, theirs = (
        [(file.rows, file.marks.total) for file in each if file.split == "train"]
        for each in (parsed, entry.inputs)
    )
    return ours == theirs and all(total for _, total in ours)


def check_rows_are_new(run: Run, parent: Entry, parsed: list[InputFile]) -> None:
    """Refuse a file that holds rows of a learned one: an edited, joined or re-sorted copy."""
    learned = [(f"which {run.name_of(entry)} learned", file) for entry, file in run.learned(parent)]
    known = _SketchIndex()
    for origin, file in learned:
        known.add(file, origin)
    for file in (file for file in parsed if file.split == "train"):
        earlier = [
            (origin, old) for origin, old in learned if old.has_path_of(file) and old.rows != 0
        ]
        if match := known.sharing_rows_with(file):
            raise _duplicate_rows_error(f"{file.path} holds rows of {match}")
        if earlier and not (file.learned_lines or file.learned_days):
            origin, old = earlier[-1]
            if not _comparable(old.marks):
                doubt = "has changed" if old.content else "was touched or copied since"
                raise _duplicate_rows_error(
                    f"{file.path}, {origin}, {doubt} and may hold the same rows"
                )
            say("update", f"{file.path} was learned before, but now holds other rows")
        known.add(file, "which is also given")


def _duplicate_rows_error(problem: str) -> UserError:
    return UserError(
        f"nothing was learned: {problem}. Those rows would be learned twice, and would leak into "
        "the held-out rows. Leave the file out, roll back to before it, or add --force"
    )


def _comparable(marks: RowHashes) -> bool:
    return max(len(marks.ordered), len(marks.unordered)) >= MIN_HASHES


class _SketchIndex:
    """An inverted index from row hashes to the files that have them."""

    def __init__(self) -> None:
        self.files: list[tuple[str, RowHashes]] = []
        self.by_hash: dict[int, list[int]] = {}

    def add(self, file: InputFile, origin: str) -> None:
        for row_hash in file.marks.ordered + file.marks.unordered:
            self.by_hash.setdefault(row_hash, []).append(len(self.files))
        self.files.append((f"{file.path}, {origin}", file.marks))

    def sharing_rows_with(self, file: InputFile) -> str | None:
        """Return the description of an indexed file that shares rows with `file`, if any."""
        ordered, unordered = (
            Counter(match for row_hash in marks for match in self.by_hash.get(row_hash, ()))
            for marks in (file.marks.ordered, file.marks.unordered)
        )
        for match in ordered | unordered:
            name, marks = self.files[match]
            min_shared_rows = max(MIN_SHARED_ROW_SHARE * len(marks.unordered), MIN_HASHES)
            if ordered[match] >= MIN_SHARED_WINDOWS or unordered[match] >= min_shared_rows:
                return name
        return None


def _listed(paths: list[str]) -> str:
    return paths[0] + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")
