"""The code location: the project in `TON_PROJECT`, or in the current folder."""

import os
from pathlib import Path

from ton_assets.executor import PINNED, Run
from ton_assets.graph import build_definitions
from ton_pipeline.project import Project
from ton_pipeline.runtime.planner import plan_project
from ton_pipeline.stages import STAGES

run = Run.read(os.environ[PINNED]) if PINNED in os.environ else None
project = Project(Path(os.environ.get("TON_PROJECT", ".")).resolve())
defs = build_definitions(run.plan if run else plan_project(project, STAGES), run)
