"""A project folder and the places inside it."""

import os
from dataclasses import dataclass
from pathlib import Path

from ton_pipeline.errors import TonError, suggest

RECIPES = Path(__file__).parent / "recipes"


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}


@dataclass(frozen=True)
class Project:
    root: Path
    state_name: str = ".ton"

    @property
    def state(self) -> Path:
        return self.root / self.state_name

    @property
    def store(self) -> Path:
        return self.state / "store"

    @property
    def images(self) -> Path:
        return self.store / "images"

    @property
    def cache(self) -> Path:
        """Work that is worth keeping but safe to delete."""
        return self.state / "cache"

    @property
    def is_scratch(self) -> bool:
        """It has a store of its own inside the real project's, and no warehouse or reports."""
        return self.state_name != ".ton"

    @property
    def warehouse(self) -> Path:
        return self.root / "warehouse.duckdb"

    def report(self, experiment: str) -> Path:
        return self.root / "reports" / f"{experiment}.html"

    def checkpoint(self, key: str) -> Path:
        return self.cache / "checkpoints" / f"{key}.pt"

    def end_state(self, key: str) -> Path:
        """The checkpoint of a stage's last step."""
        return self.cache / "finished" / f"{key}.pt"

    def live(self, key: str) -> Path:
        """The steps so far of a stage that has not finished."""
        return self.state / "live" / f"{key}.jsonl"

    def path(self, written: str) -> Path:
        """A path as an experiment file gives it, with either kind of slash."""
        return self.root / os.path.expanduser(written.replace("\\", "/"))

    def own_experiments(self) -> dict[str, Path]:
        files = sorted((self.root / "experiments").glob("[!.]*"))
        return {file.stem: file for file in files if file.suffix.lower() in (".yaml", ".yml")}

    def experiments(self) -> dict[str, Path]:
        """The experiment files by name. A project with none shows the quickstart."""
        return self.own_experiments() or {"quickstart": recipes()["quickstart"]}

    def init(self, recipe: str) -> Path:
        """Copies a recipe into `experiments/`."""
        if recipe not in recipes():
            raise TonError(f"There is no recipe `{recipe}`. {suggest(recipe, recipes())}")
        if existing := self.own_experiments().get(recipe):
            raise TonError(f"{existing} exists already. Edit it, or move it away to start again.")
        file = self.root / "experiments" / f"{recipe}.yaml"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(recipes()[recipe].read_bytes())
        return file
