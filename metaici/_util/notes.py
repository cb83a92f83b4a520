"""The kinds of a model's notes, which say how long each holds. A note of no such kind holds for good."""


class PassingNote(str):
    """A note that concerns the last batch of data alone, or that each `update` judges anew."""


class PoorDataNote(str):
    """A note that the data were too poor. It lapses once `update` has had richer data."""


# A file keeps each note's kind by its name here.
NOTE_KINDS: dict[str, type[str]] = {"lasting": str, "passing": PassingNote, "poor data": PoorDataNote}
