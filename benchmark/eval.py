"""`inf-llm grade` under the flags of thunlp/InfLLM's benchmark/eval.py."""

import argparse
import sys

from inf_llm.cli import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir_path", required=True)
    parser.add_argument("--e", action="store_true")
    args = parser.parse_args()
    sys.exit(main(["grade", args.dir_path, *["--e"] * args.e]))
