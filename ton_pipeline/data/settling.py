"""Decides what a source's golds mean, where no single row shows it. A record that gets a `reason` is rejected."""

import re
from collections import defaultdict

from ton_pipeline.answers.accepted import accepted
from ton_pipeline.answers.choices import same_option
from ton_pipeline.data.checks import NO_GOLD
from ton_pipeline.data.records.golds import refuse_decimal_comma
from ton_pipeline.data.records.options import settle
from ton_pipeline.data.settings import Records, Source, Table
from ton_pipeline.runtime.store.tables import Record


def settle_golds(records: list[Record], source: Source) -> None:
    _reject_replies_beside_golds(records)
    records = [record for record in records if record["answer"] and "reason" not in record]
    with_options = [record for record in records if record["readings"]]
    for record, letter in zip(with_options, settle([record["readings"] for record in with_options]), strict=True):
        record["answer"] = letter
    if isinstance(source, Table) and source.kind == "auto" and source.decimal is None:
        _refuse_decimal_commas(records)
    if isinstance(source, Records):
        _reject_contradictions(records)


def _reject_replies_beside_golds(records: list[Record]) -> None:
    """Where the user has golds for some rows, a logged reply is not one for the others."""
    replied = [record for record in records if "reply" in record["notes"]]
    if len(replied) < len(records):
        for record in replied:
            record["reason"] = f"{NO_GOLD}: other rows have a gold, so the reply is not taken for one"


def _refuse_decimal_commas(records: list[Record]) -> None:
    """`2,5` lists two numbers only where other golds show that the decimal mark is a point."""
    if not any(re.fullmatch(r"-?\d+\.\d+", record["answer"]) for record in records):
        for record in records:
            if record["kind"] == "text" and not re.search(r",\d{3}\b", record["answer"]):
                refuse_decimal_comma(record["answer"], record["source_row"])


def _reject_contradictions(records: list[Record]) -> None:
    """Of two different golds for the same words, one is wrong. A picture may rightly have several labels."""
    alike = defaultdict[object, list[Record]](list)
    for record in records:
        if not record["images"]:
            alike[record["question"], record["history"]].append(record)
    for first, *others in alike.values():
        if rival := next((other for other in others if not _agree(first["answer"], other["answer"])), None):
            for record in (first, *others):
                elsewhere = (rival if record is first else first)["source_row"]
                record["reason"] = f"the same question has different answers: see also {elsewhere}"


def _agree(one: str, other: str) -> bool:
    return one == other or any(same_option(a, b) for a in accepted(one) for b in accepted(other))
