"""The sizes of questions and passages. A command checks them before it loads torch."""

from __future__ import annotations

from collections.abc import Sequence

MAX_SOURCE_CHARS = 5000  # By default.
COMMANDS_SOURCE_CHARS = 4000  # Someone is waiting, and each thousand costs a large model seconds.
PASSAGES_CHUNK_SIZE = 256  # Tokens in a pass. On a CPU, more are slower and hold hundreds of megabytes.
RANKER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_QUESTION_CHARS = 4000


def check_questions(questions: str | Sequence[str]) -> list[str]:
    questions = [questions] if isinstance(questions, str) else list(questions)
    for i, question in enumerate(questions):
        if not isinstance(question, str) or not question.strip():
            raise ValueError(f"question {i} must be a string that is not empty")
        if len(question) > MAX_QUESTION_CHARS:
            raise ValueError(f"question {i} has {len(question):,} characters, and the limit is {MAX_QUESTION_CHARS:,}")
    return questions
