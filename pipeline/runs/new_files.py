"""Finds the input files of an update that the served model has not learned."""

from collections.abc import Collection, Sequence
from itertools import product

from pipeline.config import Config
from pipeline.config.settings import explicit_settings, model_settings
from pipeline.errors import UserError
from pipeline.runs import digests
from pipeline.runs.ledger import Entry, InputFile
from pipeline.runs.run import Run
from pipeline.runtime import files
from pipeline.runtime.console import say

# Logs that failed one of these checks are bad in themselves, so later updates skip them too. After
# the check `model` they do as long as the settings, which may have been the cause, are the same.
PERMANENT_FAULTS = {"label", "fields", "scores"}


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
        if config.data.label_delay:  # the rows that were checked came from earlier files
            lasting = set()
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
    earlier = [old for _, old in learned if old.has_path_of(file) or old.content == file.content]
    withheld = {day for old in earlier for day in old.withheld_days}
    return withheld - {day for old in earlier for day in old.days}


def check_not_resent(run: Run, parent: Entry, parsed: list[InputFile], known: set[str]) -> None:
    """Refuse a changed copy of a learned file whose rows can no longer be recognized.

    `known` has the ids of the trainings whose row identities are stored.
    """
    for (entry, old), file in product(run.learned(parent), parsed):
        is_unknown = entry.id not in known and old.has_path_of(file) and not file.learned_lines
        if is_unknown and (old.content is None or set(old.days) & set(file.days)):
            raise UserError(
                f"nothing was learned: {file.path} may hold the same rows as when "
                f"{run.name_of(entry)} learned it, and those are too old to be matched. They would "
                "be learned twice. Leave the file out, use `xfm run --restart`, or add --force"
            )


def _listed(paths: list[str]) -> str:
    return paths[0] + (f" and {len(paths) - 1:,} more" if len(paths) > 1 else "")
