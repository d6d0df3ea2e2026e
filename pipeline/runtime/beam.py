"""Run a Beam job, in this process unless Beam options select another runner."""

import difflib
import posixpath
import re
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from pipeline.errors import Interrupted, UserError, suggest
from pipeline.runtime import files, process
from pipeline.runtime.beam_steps import Flow, SideInput
from pipeline.runtime.console import say
from pipeline.runtime.threads import THREADS

LOCAL_RUNNER = "FnApiRunner"  # Beam's default would download Prism, and its other modes open ports
TYPO_SIMILARITY = 0.9  # high, so that a remote runner's own options are not taken for typos
LOCAL_OPTIONS = [
    f"--runner={LOCAL_RUNNER}",
    "--direct_running_mode=in_memory",
    "--no_pipeline_type_check",
]


def run_beam(steps: Callable[[Flow], object], beam_args: Sequence[str] = ()) -> None:
    """Build a pipeline with `steps`, run it to completion, and re-raise workers' user errors."""
    options = PipelineOptions([*LOCAL_OPTIONS, f"--direct_num_workers={THREADS}", *beam_args])
    runner = _checked_runner(options) if beam_args else LOCAL_RUNNER
    try:
        pipeline = beam.Pipeline(options=options)
    except ValueError as error:
        raise UserError(f"Beam: {error}") from None
    try:
        # In a notebook, Beam would import its interactive tools, which fail under pandas 3.
        with mock.patch("apache_beam.pipeline.alter_label_if_ipython", create=True):
            steps(Flow(pipeline))
            job = pipeline.run()
        _wait(job, runner)
    except Interrupted:
        raise
    except Exception as error:
        # Runners add the step's name to the message, or wrap it in a traceback of their own.
        text = f"{type(error).__name__}: {error}"
        if messages := re.findall(r"UserError: (.*?)(?: \[while running|\Z)", text, re.DOTALL):
            raise UserError(messages[-1].strip()) from None
        if runner == LOCAL_RUNNER:
            raise
        raise UserError(f"the job failed on {runner}, and nothing was written: {text}") from error


def beam_results(steps: Callable[[Flow], SideInput], folder: str, beam_args: Sequence[str]) -> Any:
    """Run a job and return its result, which is passed back as a JSON file in `folder`."""
    path = f"{folder}/results.json"
    run_beam(lambda flow: flow.once(files.write_json, path, steps(flow)), beam_args)
    if not files.exists(path):
        raise UserError(
            f"the job's results did not reach {posixpath.dirname(folder)}, so nothing was written. "
            "Beam's workers must share that disk or object storage"
        )
    return files.read_json(path)


def _checked_runner(options: PipelineOptions) -> str:
    """Return the runner's name, after checking for misspelled options, which Beam ignores."""
    known = options.get_all_options()
    runner = str(known["runner"])
    if "dask" in runner.lower():
        raise UserError("Beam's Dask runner repeats and drops steps, and would corrupt the output")
    for name in options.get_all_options(retain_unknown_options=True).keys() - known.keys():
        if runner == LOCAL_RUNNER or difflib.get_close_matches(name, known, cutoff=TYPO_SIMILARITY):
            raise UserError(f"Beam has no option --{name}. {suggest(name, known)}")
    return runner


def _wait(job: Any, runner: str) -> None:
    """Wait for a job, and cancel a remote one on Ctrl-C or SIGTERM."""
    if runner == LOCAL_RUNNER:
        job.wait_until_finish()
        return
    name = job.job_id() if hasattr(job, "job_id") else getattr(job, "_job_id", "")
    say("beam", f"job {name} is running on {runner}")
    try:
        with process.termination_as_interrupt():
            state = job.wait_until_finish()
    except KeyboardInterrupt:
        try:
            job.cancel()
        except Exception as error:
            raise Interrupted(
                f"could not cancel job {name} ({error}). Stop it yourself on {runner}"
            ) from None
        raise Interrupted(f"job {name} is cancelled") from None
    if state != "DONE":
        raise RuntimeError(f"job {name} is {state}")
