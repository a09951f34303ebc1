"""The keys under `corpus`."""

from ton_pipeline.runtime.experiment.section import Count, Rate, Section


class Dropout(Section):
    dropout: Rate = 0.5
    """The probability that an example's thought is replaced by a skip."""
    adaptive: bool = False
    """Drop more where the base model answers well without a thought. `dropout` is then the mean rate."""


class Corpus(Dropout):
    samples: Count = 8
    """Direct answers that measure each example's pass rate, for `adaptive`."""


class CorpusKeys(Section):
    corpus: Corpus = Corpus()
