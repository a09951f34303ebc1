"""The examples on which the choice is fitted."""

from ton_pipeline.errors import TonError
from ton_pipeline.example import Example
from ton_pipeline.hashing import draw

MODES = ("think", "skip")


def unseen_examples(examples: list[Example], *, trained: bool) -> list[Example]:
    """The rows that the model was neither trained on nor will be tested on.

    On its training rows a model is right more often than it will be in use, and most of all where it thinks.
    """
    unseen = [each for each in examples if each.split == "validation" or (each.split == "train" and not trained)]
    if not unseen:
        raise TonError(
            "choice: it is fitted on rows that training did not see, and the dataset has no split `validation`. "
            "Set `dataset.fractions.validation`, to 0.2 for example, to make one from the training rows."
        )
    return unseen


def sample_of(examples: list[Example], most: int, seed: int) -> list[Example]:
    """A seeded sample. Questions on one image stay together, so that they share its prefill."""

    def place(example: Example) -> float:
        return draw("gains", seed, example.images[0].stem if example.images else example.question)

    return sorted(examples, key=place)[:most]
