"""`inf-llm eval` under the flags of thunlp/InfLLM's benchmark/pred.py. Other arguments are passed on."""

import argparse
import sys

from inf_llm.cli import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--config_path", required=True)
    parser.add_argument("--output_dir_path", required=True)
    parser.add_argument("--datasets", required=True)
    parser.add_argument("--world_size")
    args, rest = parser.parse_known_args()  # --rank and --verbose have kept their names.
    rest += ["--world-size", args.world_size] if args.world_size else []
    sys.exit(
        main(["eval", "--config", args.config_path, "--out", args.output_dir_path, "--tasks", args.datasets, *rest])
    )
