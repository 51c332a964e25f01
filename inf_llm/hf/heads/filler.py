"""Seeded text to hide facts in."""

from __future__ import annotations

import random
from collections.abc import Iterator

ADJECTIVES = (
    "amber brisk clumsy distant eager faded gentle hollow idle jagged keen lofty mellow narrow olive patient quiet "
    "rusty silent tidy uneven vivid weary young ancient bitter crooked dusty empty frozen golden humble"
).split()
NOUNS = (
    "anchor basket candle drum engine feather garden hammer island jacket kettle ladder mirror needle orchard pillow "
    "quarry ribbon saddle tower umbrella valley wagon yard barrel cottage desk fence gate helmet lantern meadow"
).split()
_PEOPLE = "weaver miller teacher traveller gardener painter shepherd carpenter neighbour student cook sailor".split()
_VERBS = "noticed mended described sketched admired passed forgot inspected remembered measured praised avoided".split()
_TIMES = ("At dawn", "Later that week", "After the rain", "In the autumn", "Before supper", "Now and then", "By noon")
_SHAPES = (
    "{time}, the {person} {verb} the {adjective} {noun}.",
    "A {adjective} {noun} stood beside the {other}, and the {person} {verb} it.",
    "Nobody knew why the {person} had {verb} the {noun}.",
    "The {noun} near the {other} seemed {adjective} to every {person}.",
    "{time}, there was talk of a {adjective} {noun} beyond the {other}.",
    "Although the {noun} was {adjective}, the {person} {verb} the {other} instead.",
)


def filler_sentences(rng: random.Random) -> Iterator[str]:
    """Endless plain sentences, with no digits and no names."""
    while True:
        noun, other = rng.sample(NOUNS, 2)
        words = {"time": _TIMES, "person": _PEOPLE, "verb": _VERBS, "adjective": ADJECTIVES}
        yield rng.choice(_SHAPES).format(
            noun=noun, other=other, **{slot: rng.choice(pool) for slot, pool in words.items()}
        )
