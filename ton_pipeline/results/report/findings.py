"""One arm's results against its baseline. The run's summary, the report and the model card all tell these."""

from dataclasses import dataclass
from pathlib import Path

from ton_pipeline.errors import TonError
from ton_pipeline.project import Project
from ton_pipeline.results.report.coverage import Coverage, counted
from ton_pipeline.results.report.no_verdict import NoVerdict
from ton_pipeline.results.report.provenance import Provenance, provenances
from ton_pipeline.results.warehouse.query import query
from ton_pipeline.results.warehouse.verdicts import judged_mode
from ton_pipeline.runtime.inventory import Inventory
from ton_pipeline.runtime.store.tables import Record

LEAST_WELL_FORMED = 0.5
"""There is no verdict if the arm or its baseline has a smaller share of well-formed replies."""


class NoResultsError(TonError):
    """An experiment has no current scores. `cause` says so without the remedy, which differs in the UI."""

    def __init__(self, cause: str, file: str) -> None:
        super().__init__(f"{cause}. `ton run {file}` makes them.")
        self.cause = cause


@dataclass(frozen=True)
class Findings:
    experiment: str
    file: str
    """The name by which the experiment is run."""
    results: list[Record]
    """Each arm and mode on one split, with its verdict against the baseline."""
    judged: Record
    """The one of `results` that the verdict is about."""
    provenances: dict[str, Provenance]
    awaited: list[str]
    """The judged arm and the baseline, as far as they have no results yet."""
    coverage: Coverage

    @property
    def arm(self) -> str:
        return str(self.judged["arm"])

    @property
    def split(self) -> str:
        return str(self.judged["split"])

    @property
    def provenance(self) -> Provenance:
        return self.provenances[self.arm]

    @property
    def seed(self) -> int:
        """The arm's first, which an export takes."""
        return int(self.provenance.seed or 0)

    @property
    def measure(self) -> str:
        """What the verdict stands on: `accuracy`, or `agreement` with the baseline where the golds are too few."""
        return str(self.judged["measure"] or ("accuracy" if self.judged["golds"] else "agreement"))

    def standing(self, result: Record) -> str:
        """How well one of `results` did, as the rest of a sentence that names it."""
        if result["golds"] == result["n"]:
            return f"is right on {result['accuracy']:.1%}"
        parts = []
        if result["agreement"] is not None and not result["is_baseline"]:
            parts.append(f"agrees with the baseline on {result['agreement']:.1%} of the short answers")
        if result["golds"]:
            parts.append(f"is right on {result['accuracy']:.1%} of the {result['golds']:,} with a gold")
        return " and ".join(parts) or "has no gold to be scored by"

    @property
    def command(self) -> list[str]:
        """The arguments of `ton` that make the results that are lacking."""
        return ["run", self.file, *(word for arm in self.awaited for word in ("--arm", arm))]

    @property
    def export_command(self) -> list[str]:
        return ["export", self.experiment, "exported", "--arm", self.arm]

    @property
    def malformed(self) -> bool:
        return _is_malformed(self.judged)

    @property
    def is_held_out(self) -> bool:
        """Training sees the split `train`. The choice is fitted on `validation`, and on `train` if nothing else is."""
        if self.coverage.seen == self.coverage.examples:
            return False
        if "choice" in self.provenance.stages:
            return self.split not in ("train", "validation")
        return not (self.split == "train" and self.provenance.is_trained)

    @property
    def no_verdict(self) -> NoVerdict | None:
        if self.awaited:
            return NoVerdict.AWAITED
        if self.malformed:
            return NoVerdict.MALFORMED
        if self.judged["baseline_arm"] is None:
            return NoVerdict.NO_BASELINE
        if self.judged["baseline_arm"] == self.arm:
            return NoVerdict.IS_BASELINE
        if not self.is_held_out:
            return NoVerdict.NOT_HELD_OUT
        if not (baseline := next((result for result in self.results if result["is_baseline"]), None)):
            return NoVerdict.BASELINE_NOT_EVALUATED
        if _is_malformed(baseline):
            return NoVerdict.BASELINE_MALFORMED
        return None if self.judged["measure"] else NoVerdict.NO_ANSWERS

    @property
    def why_no_verdict(self) -> str:
        assert self.no_verdict
        cause = self.no_verdict.value.format(**self.judged, awaited=" or ".join(self.awaited))
        return f"There is no verdict, because {cause}."

    @property
    def baseline(self) -> Record | None:
        """None where there is no verdict."""
        return None if self.no_verdict else next(result for result in self.results if result["is_baseline"])

    @property
    def baseline_description(self) -> str:
        made = self.provenances[self.judged["baseline_arm"]]
        same_start = all(made.parameters[key] == self.provenance.parameters[key] for key in ("model", "prompt"))
        if made.learned_to_skip or not same_start:
            return "another arm"
        return "the same model trained always to think" if made.is_trained else "the model as it was, untouched"

    @property
    def saving(self) -> float:
        """The share of the baseline's output tokens."""
        assert self.baseline
        return float(1 - self.judged["mean_tokens"] / self.baseline["mean_tokens"])

    @property
    def forced_to_think(self) -> Record | None:
        return next((each for each in self.results if each["is_judged"] and each["mode"] == "think"), None)

    @property
    def thoughts_fall_short(self) -> bool:
        """Even forced to think, the arm is below the baseline by more than the margin, or by more than chance."""
        thinking = self.forced_to_think
        if not (self.baseline and thinking):
            return False
        return bool(thinking["difference"] < -thinking["margin"] or thinking["difference_high"] < 0)

    @property
    def passes_by_the_cap(self) -> bool:
        """It loses more than the margin on the examples where the baseline was allowed to finish."""
        difference = self.coverage.uncapped_difference
        if self.measure != "accuracy" or not self.coverage.baseline_capped or difference is None:
            return False
        return bool(difference < -self.judged["margin"])

    @property
    def cuts_unchecked(self) -> bool:
        """It cuts the thought on more than the margin's share of the prompts on which no answer can be compared."""
        return bool(self.coverage.cut_unchecked > self.judged["margin"] * self.coverage.no_short_answer)

    @property
    def caveats(self) -> list[str]:
        """Sentences that belong beside the verdict."""
        caveats = []
        if self.measure == "agreement":
            golds = self.judged["golds"]
            cause = f"{counted(golds, 'gold')} would be too few" if golds else "there are no golds"
            caveats.append(
                f"The verdict stands on agreement with the baseline and not on accuracy, because {cause}. "
                "Every changed answer counts as a loss."
            )
        if self.thoughts_fall_short and (thinking := self.forced_to_think):
            caveats.append(
                f"Even forced to think, {self.arm} is {-100 * thinking['difference']:.1f} points short of the "
                "baseline. That loss comes from its training, and skipping less will not win it back."
            )
        return caveats + self.coverage.sentences(self.arm)

    @property
    def passing_without_thought(self) -> list[Record]:
        return [result for result in self.results if result["skip_rate"] == 1 and result["verdict"] == "pass"]


def _is_malformed(result: Record) -> bool:
    return bool(result["mode"] != "direct" and result["format_rate"] < LEAST_WELL_FORMED)


def query_file(project: Project, name: str, **parameters: object) -> list[Record]:
    """The rows of a `.sql` file of this folder."""
    return query(project, Path(__file__).with_name(f"{name}.sql").read_text(encoding="utf-8"), parameters).records()


def findings(inventory: Inventory, experiment: str, arm: str | None = None) -> Findings:
    """Of `arm`, or else of `report.arm`. Where that has no results yet, another arm's are shown."""
    plan, file = inventory.plan, inventory.plan.file_of(experiment) or experiment
    results = query_file(plan.project, "arm_results", experiment=experiment, arm=arm)
    own = {result["mode"]: result for result in results if result["is_judged"]}
    if not own:
        reason = inventory.out_of_date.get(experiment)
        earlier = f": {reason.rstrip('.')}. Its earlier ones are in `history.skip_stats`" if reason else ""
        raise NoResultsError(f"`{experiment}` has no current results{earlier}", file)
    report, scored = plan.reports[experiment], provenances(inventory, experiment)
    awaited = [name for name in dict.fromkeys((arm or report.arm, report.baseline)) if name and name not in scored]
    judged = own[judged_mode(own)]
    scope = {name: judged[name] for name in ("experiment", "arm", "split", "checkpoint", "mode")}
    (counts,) = query_file(plan.project, "coverage", **scope)
    found = Findings(experiment, file, results, judged, scored, awaited, Coverage(**counts))
    if found.no_verdict:
        for result in results:
            result["verdict"] = None
    return found
