import gc
import os

import pytest
from direct_flow import run_directly
from hypothesis import settings

from pipeline.runtime.process import import_tensorflow
from pipeline.workflows.demo import ad_log

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # as in the commands that tests compare with
import_tensorflow()
gc.set_threshold(
    200_000
)  # as in the command: sweeping the libraries' objects takes much of the time

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.register_profile("thorough", max_examples=5000, deadline=None, database=None)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


# These run preprocessing on Beam, as do all tests that start a command. The others call its steps
# directly, which saves a second each time.
ON_BEAM = {"preprocess", "runners", "buckets", "docs", "stored", "replay", "runtime", "real_files"}


@pytest.fixture(scope="module", autouse=True)
def direct_steps(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.module.__name__.removeprefix("test_") not in ON_BEAM:
            patch.setattr("pipeline.runtime.beam.run_beam", run_directly)
        yield


@pytest.fixture(scope="session")
def ads():
    """A small synthetic log. Tests must not change it."""
    return ad_log(4000, users=40, ads=30)


@pytest.fixture
def no_report():
    """Drawing the report takes a third of a small run's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.lifecycle.evaluate.run_report", lambda *_: "")
        yield patch
