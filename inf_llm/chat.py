"""`python -m inf_llm.chat` is `inf-llm chat`."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main(["chat", *sys.argv[1:]]))
