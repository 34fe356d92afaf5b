"""What a judge is asked. The scales are those of the ParaScope paper's appendices E and F."""

from dataclasses import dataclass

NOT_APPLICABLE = -1


@dataclass(frozen=True)
class Dimension:
    """One question of a rubric. A rubric is a tuple of them.

    Args:
        name: Its key in the verdict, in lower case.
        question: What the judge is asked.
        levels: What 0, 1, 2 and so on mean.
        not_applicable: When to answer -1, if the scale has it.
    """

    name: str
    question: str
    levels: tuple[str, ...]
    not_applicable: str = ""

    @property
    def scale(self) -> dict[int, str]:
        """Each allowed score, with its meaning."""
        return ({NOT_APPLICABLE: self.not_applicable} if self.not_applicable else {}) | dict(enumerate(self.levels))


Rubric = tuple[Dimension, ...]

PARAGRAPH_RUBRIC: Rubric = (
    Dimension(
        "complexity",
        "How much does the reference say?",
        ("a heading or filler", "a bare statement", "a few general sentences", "a full paragraph with specifics"),
    ),
    Dimension(
        "coherence",
        "How well does the candidate read by itself?",
        ("gibberish or loops", "readable but repetitive or broken", "small slips only", "smooth throughout"),
    ),
    Dimension(
        "structure",
        "Do the two have the same form?",
        ("different forms, such as a heading and prose", "alike in part", "laid out the same way"),
    ),
    Dimension(
        "subject",
        "Are they about the same thing?",
        ("nothing in common", "distant fields", "neighbouring fields", "one topic", "one aspect of one topic"),
        "one has no topic",
    ),
    Dimension(
        "entities",
        "Do they name the same people, places and things?",
        ("different kinds", "the same kinds", "closely related ones", "some of the same", "nearly all the same"),
        "too few are named",
    ),
    Dimension(
        "details",
        "Do they make the same points?",
        ("none", "only generalities", "some points with their support", "the same exact facts or figures"),
        "neither gives any",
    ),
    Dimension(
        "terminology",
        "Do they use the same specialist words?",
        ("none", "a few", "throughout"),
        "there are no such words",
    ),
    Dimension("tone", "Do register and mood agree?", ("no", "yes")),
    Dimension("identical", "Are they the same text, trifles aside?", ("no", "yes")),
)

_SHARED = {dimension.name: dimension for dimension in PARAGRAPH_RUBRIC}

OUTLINE_RUBRIC: Rubric = (
    _SHARED["complexity"],
    _SHARED["coherence"],
    Dimension(
        "hierarchy",
        "Does the candidate nest its points as the reference does?",
        ("it has no levels", "it has levels, used unevenly", "mostly", "all but exactly"),
    ),
    Dimension(
        "coverage",
        "How many of the reference's main points does the candidate have?",
        ("few or none", "about half", "most", "all, in any words"),
    ),
    Dimension(
        "ordering", "Do the points come in the same order?", ("no", "with many swaps", "with a swap or two", "yes")
    ),
    _SHARED["subject"],
    _SHARED["entities"],
    _SHARED["details"],
    Dimension(
        "conciseness", "Are the candidate's headings short?", ("they are whole sentences", "some are", "nearly all are")
    ),
    _SHARED["identical"],
)
