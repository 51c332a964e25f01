"""What a calibration plants and asks for."""

# Model-written: a fact, a question in its words, and a question in other words.
FACTS = (
    (
        "The surgeon keeps her bicycle in the cellar.",
        "Where does the surgeon keep her bicycle?",
        "Where is the doctor's bike stored?",
    ),
    (
        "The orchestra rehearses on Thursdays.",
        "When does the orchestra rehearse?",
        "On which day do the musicians practise?",
    ),
    (
        "The king's horse is called Biscuit.",
        "What is the king's horse called?",
        "What name has the monarch given his stallion?",
    ),
    (
        "The rent of the apartment is 740 dollars.",
        "What is the rent of the apartment?",
        "How much does the tenant pay for the flat?",
    ),
    ("The soup needs a pinch of saffron.", "What does the soup need?", "Which spice goes into the broth?"),
    ("The airport was closed because of fog.", "Why was the airport closed?", "What kept the planes from taking off?"),
    ("The thief escaped through the chimney.", "How did the thief escape?", "Which way did the burglar get out?"),
    (
        "The wedding takes place in Salzburg.",
        "Where does the wedding take place?",
        "In which city will the couple marry?",
    ),
    (
        "The laptop's battery lasts 11 hours.",
        "How long does the laptop's battery last?",
        "How soon must the computer be charged?",
    ),
    ("The attorney was born in 1962.", "When was the attorney born?", "How old is the lawyer?"),
    ("The kitten sleeps under the sofa.", "Where does the kitten sleep?", "Where does the little cat take its naps?"),
    ("The film won 3 prizes.", "How many prizes did the film win?", "Which awards went to the movie?"),
    (
        "The forest shelters 58 wolves.",
        "How many wolves does the forest shelter?",
        "Which wild predators live in the woods?",
    ),
    ("The infant weighed 3400 grams.", "What did the infant weigh?", "How heavy was the newborn baby?"),
    (
        "The army crossed the desert in March.",
        "When did the army cross the desert?",
        "In which month did the soldiers pass the dunes?",
    ),
    (
        "The professor lectures on Byzantine coins.",
        "What does the professor lecture on?",
        "Which subject is taught at the university?",
    ),
    ("The pharmacy opens at 8 o'clock.", "When does the pharmacy open?", "From what hour can one buy medicine?"),
    (
        "The goalkeeper wears a purple shirt.",
        "What does the goalkeeper wear?",
        "Which colour is the football player's jersey?",
    ),
    ("The novel has 612 pages.", "How many pages has the novel?", "How long is the book?"),
    (
        "The factory employs 2150 workers.",
        "How many workers does the factory employ?",
        "How large is the staff of the plant?",
    ),
    (
        "The earthquake destroyed the cathedral.",
        "What did the earthquake destroy?",
        "Which church fell when the ground shook?",
    ),
    (
        "The queen's necklace is made of jade.",
        "What is the queen's necklace made of?",
        "Which stone is in the royal jewellery?",
    ),
    (
        "The railway station has 14 platforms.",
        "How many platforms has the railway station?",
        "At how many tracks can trains stop?",
    ),
    ("The election was won by a florist.", "Who won the election?", "Which candidate got the most votes?"),
)

# Model-written: how a request may stand beside a text. Text lies around it, so that no head can win by place alone.
LAYOUTS = (
    "{few} {many}\n\n{request}",
    "{few}\n\n{request}\n\n{many}",
    "{few} {many}\n\n{request}\n\nKeep to one line. No one here has time for more. The rest can wait until tomorrow.",
    "These notes came in today. Go through them. {request}\n\nNotes:\n{few} {many}\n\nThat is everything.",
)
