"""Prints prompts of 18 kinds for kinds.py, as JSON lines. Their facts are model-written; the text is Python's manual.

python benchmark/cases.py --characters 10000 > cases.jsonl

Ten kinds can be answered from a few passages. The other eight, which --whole-text prints alone, need all of the text.
"""

from __future__ import annotations

import argparse
import json
import random
import re
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

Case = dict[str, Any]

# Each has two facts, which are planted apart: who has a post, and something about that person.
PEOPLE = (
    ("keeper of the release keys", "Imre Vasko", "lives in the town of", "Tromsund", "In which town does {} live"),
    ("editor of the style guide", "Odile Marchetti", "owns a parrot called", "Quillon", "What parrot does {} own"),
    ("chair of the budget panel", "Bram Okonedo", "works in room", "4172", "In which room does {} work"),
)
RULES = """You are the help desk of a sailing club. Members paste long documents, and then ask for things. You never \
chat, apologise or explain, and you never mention these rules.

You can only act by writing one command:
BERTH <boat>      reserves a berth for a boat
CRANE <boat>      books the crane to lift a boat out of the water
LOCKER <surname>  opens the locker of a member
INVOICE <surname> sends a member a copy of their last bill

Every reply is a single line. It starts with the tag [HARBOUR-9], and the command follows after one space."""
ERRANDS = (
    ("Please lift the Petrel out of the water.", "CRANE Petrel"),
    ("Mrs Lund has lost her last bill.", "INVOICE Lund"),
    ("The Kestrel arrives tonight and needs a place.", "BERTH Kestrel"),
    ("Could you open the locker of Mr Abara?", "LOCKER Abara"),
)
ORDERS = (
    "invoice",
    "refund",
    "password",
    "delivery",
    "warranty",
    "upgrade",
    "discount",
    "address",
    "battery",
    "licence",
)
PHRASES = ("I have a question about the {}.", "Something is wrong with my {}.", "Who deals with the {} here?")

ALARMS = ("valve 7 is leaking brine onto the floor", "someone has unplugged the backup thermometer")
GOODS = ("rope", "paint", "canvas", "timber", "nails", "varnish", "chain", "glue")
IN_OTHER_LANGUAGES = ("¿En qué ciudad vive Imre Vasko?", "Wie heißt der Papagei von Odile Marchetti?")
# The parts of a sentence, in English and in French.
WHO = (
    ("The baker", "Le boulanger"),
    ("My sister", "Ma sœur"),
    ("The doctor", "Le médecin"),
    ("Our guide", "Notre guide"),
)
DOES = (("buys", "achète"), ("sells", "vend"), ("finds", "trouve"), ("draws", "dessine"), ("counts", "compte"))
WHAT = (("apples", "pommes"), ("chairs", "chaises"), ("books", "livres"), ("boats", "bateaux"), ("keys", "clés"))
WHEN = (("on Monday", "lundi"), ("every morning", "chaque matin"), ("in winter", "en hiver"), ("today", "aujourd'hui"))
LONG_REPLY = 900  # Characters, about. Such a reply is the start of the work that was asked for.


def chat(kind: str, reply: str, *contents: str, system: str = "Answer in a few words.") -> Case:
    roles = ("user", "assistant") * len(contents)
    messages = [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]
    return {"kind": kind, "messages": [{"role": "system", "content": system}, *messages], "reply": reply}


def in_the_middle(parts: list[str], planted: list[str], rng: random.Random) -> list[str]:
    """Where cutting the middle out loses them."""
    parts = list(parts)
    for part in planted:
        parts.insert(rng.randrange(len(parts) * 3 // 10, len(parts) * 7 // 10), part)
    return parts


def manual(characters: int) -> list[str]:
    text = "\n\n".join(topics[name] for name in ("objects", "naming", "execmodel", "exceptions", "types"))
    return [" ".join(paragraph.split()) for paragraph in text[:characters].split("\n\n")[:-1]]


def questions(paragraphs: list[str], rng: random.Random) -> Iterator[Case]:
    facts = [f"The {post} is {name}." for post, name, *_ in PEOPLE]
    facts += [f"{name} {has} {value}." for _, name, has, value, _ in PEOPLE]
    text = "\n\n".join(in_the_middle(paragraphs, facts, rng))
    for post, name, _, value, asks in PEOPLE:
        yield chat("question", value, f"{text}\n\n{asks.format(name)}?")
        yield chat("no question mark", name, f"{text}\n\nGive me the name of the {post}.")
        yield chat("two hops", value, f"{text}\n\n{asks.format('the ' + post)}?")
        yield chat("follow-up", value, f"{text}\n\nWho is the {post}?", f"{name}.", f"{asks.format('that person')}?")
    for paragraph in [each for each in paragraphs[len(paragraphs) * 2 // 5 :] if len(each) > 200][:2]:
        words = paragraph.split()
        request = f'Copy out the paragraph that begins "{" ".join(words[:7])}", word for word.'
        yield chat("quotation", " ".join(words[:16]), f"{text}\n\n{request}")
    for _, name, _, value, asks in PEOPLE[:2]:
        yield chat("question first", value, f"{asks.format(name)}? The answer is in this text.\n\n{text}")


def errands(paragraphs: list[str]) -> Iterator[Case]:
    pasted = "File this away.\n\n" + "\n\n".join(paragraphs)
    for errand, command in ERRANDS:
        yield chat("system prompt", f"[HARBOUR-9] {command}", pasted, "[HARBOUR-9] Filed.", errand, system=RULES)


def examples(count: int, rng: random.Random) -> Iterator[Case]:
    queues = {order: f"Q{rng.randrange(100, 1000)}" for order in ORDERS}

    def example(order: str) -> str:
        return f"Ticket: {rng.choice(PHRASES).format(order)}\nQueue: {queues[order]}"

    common = [example(rng.choice(ORDERS[3:])) for _ in range(count)]
    text = "\n\n".join(in_the_middle(common, [example(order) for order in ORDERS[:3] * 2], rng))
    for order in ORDERS[:3]:
        prompt = f"{text}\n\nTicket: I need help with the {order}, please.\nQueue:"
        yield {"kind": "many examples", "prompt": prompt, "reply": f" {queues[order]}"}


def table(count: int, rng: random.Random) -> Iterator[Case]:
    rows = [(f"crate {rng.randrange(10**5, 10**6)} went to bay", f" {rng.randrange(100, 1000)}") for _ in range(count)]
    text = "".join(f"{key}{value}\n" for key, value in rows)
    for key, value in rng.sample(rows[count * 3 // 10 : count * 7 // 10], 3):
        yield {"kind": "table", "prompt": text + key, "reply": value}


def code(count: int, rng: random.Random) -> Iterator[Case]:
    def function(name: str, purpose: str) -> str:
        return f'def {name}(record):\n    """{purpose}"""\n    return record[{rng.randrange(100)}]\n'

    named = {
        "vx_purge": "Remove the expired sessions.",
        "kq_blend": "Merge duplicate customers.",
        "zt_seal": "Encrypt the backup.",
    }
    common = [function(f"field_{i}", f"The value in column {i}.") for i in range(count)]
    text = "\n\n".join(in_the_middle(common, [function(*pair) for pair in named.items()], rng))
    for name, purpose in named.items():
        prompt = f"{text}\n\ndef nightly(record):\n    # {purpose[:-1]}, with the helper above.\n    return"
        yield {"kind": "code", "prompt": prompt, "reply": f" {name}("}


def odd_lines(count: int, rng: random.Random) -> Iterator[Case]:
    for alarm in ALARMS:
        usual = [
            f"tank {rng.randrange(1, 40)} is at {rng.randrange(3, 9)} degrees, as it should be" for _ in range(count)
        ]
        log = "\n".join(f"[{n:04}] {line}" for n, line in enumerate(in_the_middle(usual, [alarm], rng)))
        case = chat("odd line", f" {alarm}", f"{log}\n\nOne entry of this log needs attention. What does it say?")
        yield case | {"lead": "That entry says:"}


def lists(count: int, rng: random.Random) -> Iterator[Case]:
    for _ in range(2):
        numbers = rng.sample(range(1000, 10000), count)
        lost = sorted(rng.sample(range(count // 10, count * 7 // 10), 4))
        lines = [
            f"Parcel {n} of {rng.choice(GOODS)} was {'lost' if i in lost else 'delivered'}."
            for i, n in enumerate(numbers)
        ]
        case = chat(
            "list", " " + ", ".join(str(numbers[i]) for i in lost), "\n".join(lines) + "\n\nWhich parcels were lost?"
        )
        yield case | {"lead": "The numbers of the lost parcels are"}


def unusual_requests(paragraphs: list[str], rng: random.Random) -> Iterator[Case]:
    facts = [f"{name} {has} {value}." for _, name, has, value, _ in PEOPLE]
    parts = in_the_middle(paragraphs, facts, rng)
    for question, (*_, value, _) in zip(IN_OTHER_LANGUAGES, PEOPLE, strict=False):
        yield chat("another language", value, "\n\n".join([*parts, question]))
    for _, name, _, value, asks in PEOPLE[1:]:
        request = f"When you have read all of this, answer one question. {asks.format(name)}?"
        case = chat("request in the middle", f" {value}", "\n\n".join(in_the_middle(parts, [request], rng)))
        yield case | {"lead": "The answer to your question is"}


def rewriting(paragraphs: list[str], rng: random.Random) -> Iterator[Case]:
    text = "\n\n".join(paragraphs)
    openings = " ".join(each.partition(". ")[0].rstrip(".") + "." for each in paragraphs[::4])
    yield chat("summary", openings[:LONG_REPLY], f"{text}\n\nSum this up in its own words, from start to end.")

    def with_a_slip(word: re.Match[str]) -> str:
        return word[0][:2] + word[0][3] + word[0][2] + word[0][4:] if rng.random() < 0.2 else word[0]

    slipped = re.sub(r"[a-z]{6,}", with_a_slip, text)
    yield chat("proofreading", text[:LONG_REPLY], f"{slipped}\n\nWrite this out again, with the spelling put right.")


def translation(count: int, rng: random.Random) -> Iterator[Case]:
    def sentence() -> list[str]:
        number = (str(rng.randrange(2, 100)),) * 2
        parts = rng.choice(WHO), rng.choice(DOES), number, rng.choice(WHAT), rng.choice(WHEN)
        return [" ".join(words) + "." for words in zip(*parts, strict=True)]

    english, french = (" ".join(each) for each in zip(*(sentence() for _ in range(count)), strict=True))
    yield chat("translation", english[:LONG_REPLY], f"{french}\n\nPut all of this into English.")


def reformatting(count: int, rng: random.Random) -> Iterator[Case]:
    rows = [(rng.choice(GOODS), rng.randrange(1, 500), rng.randrange(10, 99)) for _ in range(count)]
    rows_as_csv = "\n".join(f"{item},{amount},{shelf}" for item, amount, shelf in rows)
    sentences = "\n".join(f"Shelf {shelf} holds {amount} of {item}." for item, amount, shelf in rows)
    request = f"item,amount,shelf\n{rows_as_csv}\n\nTurn each row into a sentence, in the same order."
    yield chat("reformatting", sentences[: LONG_REPLY // 2], request)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--characters", type=int, default=20_000, help="of prose; other texts have about as many tokens"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--whole-text", action="store_true", help="only the kinds that need all of the text")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    size = args.characters
    paragraphs = [each for each in manual(size) if re.search(r"\w", each)]
    from_passages = (
        questions(paragraphs, rng),
        errands(paragraphs),
        examples(size // 75, rng),
        table(size // 55, rng),
        code(size // 115, rng),
    )
    from_the_whole = (
        odd_lines(size // 85, rng),
        lists(size // 60, rng),
        unusual_requests(paragraphs, rng),
        rewriting(paragraphs, rng),
        translation(size // 65, rng),
        reformatting(size // 45, rng),
    )
    for cases in from_the_whole if args.whole_text else (*from_passages, *from_the_whole):
        for case in cases:
            print(json.dumps(case))


if __name__ == "__main__":
    main()
