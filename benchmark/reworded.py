"""Facts whose questions share hardly a word with them, to plant in a text. They are model-written."""

from question_sets import Question

FACTS = [
    ("The physician lives above the bakery on Alder Lane.", "Where is the doctor's home?"),
    ("Marta paid nine hundred crowns for her bicycle.", "How much did the bike cost?"),
    ("The vessel sank off Cape Wrath during a gale.", "Where was the ship wrecked?"),
    ("Our attorney plays the cello every evening.", "Which instrument does the lawyer practise?"),
    ("The infant was christened Odalys after her aunt.", "What is the baby's name?"),
    ("A lightning strike set the barn ablaze.", "What caused the farm fire?"),
    ("The monarch abdicated in favour of his niece.", "Who took the throne after the king?"),
    ("Her hound is terrified of umbrellas.", "What scares the dog?"),
    ("The tavern shuts its doors at half past eleven.", "When does the pub close?"),
    ("The burglar made off with three silver goblets.", "What did the thief steal?"),
    ("The automobile had been resprayed a bright violet.", "What colour is the car?"),
    ("Ilya wed a glassblower from Trieste.", "Who is his wife?"),
    ("The pupils were served lentil stew at midday.", "What did the schoolchildren eat for lunch?"),
    ("The summit rises 4,180 metres above the sea.", "How tall is the mountain?"),
    ("The firm dismissed forty labourers in March.", "How many workers did the company fire?"),
    ("The novelist perished of cholera in Smyrna.", "How did the writer die?"),
    ("Grandfather conceals his savings beneath the floorboards.", "Where does the old man hide money?"),
    ("The aircraft departs from Bergen at dawn.", "When does the plane leave?"),
    ("The cook is allergic to hazelnuts.", "Which food makes the chef ill?"),
    ("The match ended with a victory for the Otters.", "Which team won the game?"),
    ("The footbridge was constructed from larch planks.", "What wood is the river crossing made of?"),
    ("The gardener converses fluently in Basque.", "Which language does he speak?"),
    ("The cinema is screening a documentary about bees.", "What film can one watch?"),
    ("The landlady demands sixty pounds a week.", "How high is the rent?"),
    ("The soldiers retreated because their rations ran out.", "Why did the army withdraw?"),
    ("The kitten dozes inside the laundry basket.", "Where does the cat sleep?"),
    ("The mayor celebrated his seventieth birthday yesterday.", "How old is the town's leader?"),
    ("The bride wore a gown of green velvet.", "What was the wedding dress like?"),
    ("The pharmacist recommends ginger for nausea.", "Which remedy helps against feeling sick?"),
    ("The voyage lasted nineteen days.", "How long did the sea journey take?"),
    ("The painter's sibling repairs clocks for a living.", "What is the job of the artist's brother?"),
    ("The orchard yielded only pears this autumn.", "Which fruit was harvested?"),
]


def planted(text: str) -> tuple[str, list[Question]]:
    """The text with the facts spread evenly through its first nine tenths, each after a full stop."""
    made, questions = "", []
    start = 0
    for number, (fact, question) in enumerate(FACTS, 1):
        stop = text.index(". ", len(text) * 9 * number // (10 * len(FACTS))) + 2
        made += text[start:stop]
        questions.append(Question(question, [fact], [(len(made), len(made) + len(fact))]))
        made += f"{fact} "
        start = stop
    return made + text[start:], questions
