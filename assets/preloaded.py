"""The forkserver imports this, and with it what each step would otherwise import for itself."""

from ton_pipeline.importing import import_for_good

import_for_good(
    [
        "ton_assets.launch",
        "dagster._core.storage.sqlite_storage",
        "upath.core",
        "pyarrow.compute",
        "pandas",
        "matplotlib.figure",
    ]
)
