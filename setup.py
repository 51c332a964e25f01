import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
EXTRAS = {
    "adapters": ["peft>=0.18"],
    "chat": ["prompt_toolkit>=3.0.43"],
    "documents": [
        "firecrawl-anydoc>=0.2.5",
        "html-to-markdown>=3.21",
        "lxml>=5",
        "openpyxl>=3.1.3",
        "pypdf[crypto]>=5",
        "w3lib",
        "xlrd>=2.0.1",
    ],
    "eval": ["datasets>=3", "jieba>=0.42.1", "matplotlib>=3.9", "rouge_score>=0.1.2"],
    "serve": ["fastapi>=0.120.1", "llguidance>=1.7", "prometheus_client>=0.20", "sse-starlette>=3.3", "uvicorn>=0.30"],
}
EXTRAS["all"] = sorted({package for packages in EXTRAS.values() for package in packages})
EXTRAS["harness"] = ["lm_eval[api]>=0.4.12"]  # Large, and needed by no command.

setup(
    name="inf_llm",
    version=re.search(r'__version__ = "(.+)"', (HERE / "inf_llm" / "__init__.py").read_text())[1],
    description="Let a HuggingFace model read far past its trained window, with no training",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=[*find_packages(include=["inf_llm", "inf_llm.*"]), "inf_llm.configs"],
    package_dir={"inf_llm.configs": "config"},
    package_data={
        "inf_llm": ["py.typed"],
        "inf_llm.kernels": ["*.c", "*.h"],
        "inf_llm.configs": ["*.yaml"],
        "inf_llm.apps.evaluation": ["*.json"],
    },
    install_requires=[
        "torch>=2.8",
        "transformers>=5.17",
        "accelerate>=1.1",
        "omegaconf>=2.3",
        "triton; sys_platform == 'linux'",
        "pathspec>=0.12",
        "PyStemmer>=2.2.0.3",
        "scipy>=1.15",
        "tabulate>=0.9",
        "webencodings>=0.5",
        "xxhash>=3.1",
        # The packages above bring these along; we import them too.
        "filelock",
        "huggingface_hub",
        "jinja2",
        "numpy",
        "psutil",
        "regex",
        "safetensors",
        "tokenizers",
        "tqdm",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["inf-llm = inf_llm.cli:main"]},
)
