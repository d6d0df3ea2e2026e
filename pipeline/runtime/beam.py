"""Running a Beam transform, in this process unless Beam's own options say otherwise."""

import re
from collections.abc import Sequence

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions

from pipeline.errors import UserError
from pipeline.runtime.threads import THREADS


def run_beam(transform: beam.PTransform, beam_args: Sequence[str] = ()) -> None:
    # Beam's default runner would download Prism, and its other local modes open ports.
    local = [
        "--runner=FnApiRunner",
        "--direct_running_mode=in_memory",
        f"--direct_num_workers={THREADS}",
    ]
    try:
        with beam.Pipeline(
            options=PipelineOptions([*local, "--no_pipeline_type_check", *beam_args])
        ) as pipeline:
            _ = pipeline | transform
    except Exception as error:
        # Runners add the step's name to the message, or wrap it in a traceback of their own.
        text = f"{type(error).__name__}: {error}"
        if messages := re.findall(r"UserError: (.*?)(?: \[while running|\Z)", text, re.DOTALL):
            raise UserError(messages[-1].strip()) from None
        raise
