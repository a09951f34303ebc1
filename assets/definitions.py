"""The code location: the project in `TON_PROJECT`, or in the current folder."""

import os
from pathlib import Path

from ton_assets.graph import build_definitions
from ton_pipeline.pipeline.plan import plan_project
from ton_pipeline.project import Project

defs = build_definitions(plan_project(Project(Path(os.environ.get("TON_PROJECT", ".")).resolve())))
