"""Converting what earlier releases stored to today's formats. No other code knows those releases.

`read` and `checkpoint` convert one file in memory, and leave it as it is. `upgrade_run` adds to a
workdir, once, the files that release 0.1.0 did not have.
"""

from pipeline.migrations.documents import (
    VERSIONS,
    alias_pickled_modules,
    checkpoint,
    config,
    export_config,
    read,
)
from pipeline.migrations.workdirs import upgrade_run

__all__ = [
    "VERSIONS",
    "alias_pickled_modules",
    "checkpoint",
    "config",
    "export_config",
    "read",
    "upgrade_run",
]
