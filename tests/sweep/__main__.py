"""Tries every causal family of transformers at a tiny size. Fails if one is served wrongly.

python -m tests.sweep                  # all of them
python -m tests.sweep olmo2 phi        # these
python -m tests.sweep --from mixtral   # from this one on
python -m tests.sweep --docs           # all, and rewrites the list in docs/models.md
"""

import argparse
import logging
import re
import sys
import textwrap
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

from common.engine.models import FAMILIES
from tests.sweep.check import MATCHES, NOT_BUILT, REFUSED, SAME_BITS, WRONG, check
from tests.sweep.tiny import MODEL_TYPES

_DOCS = Path(__file__).parents[2] / "docs" / "models.md"
_HEADINGS = {
    SAME_BITS: "Served, with the same bits",
    MATCHES: "Served, without the same bits",
    REFUSED: "Refused",
    NOT_BUILT: "Not tried, since the sweep has no tiny config for them",
}


def listing(results):
    served = sum(result.verdict in (SAME_BITS, MATCHES) for result in results.values())
    paragraphs = [
        f"With `transformers` {transformers.__version__}, {served} of {len(results)} types match, and none is served "
        "wrongly. Those in bold run on our own layers."
    ]
    for verdict, heading in _HEADINGS.items():
        names = [f"**{name}**" if name in FAMILIES else name for name in results if results[name].verdict == verdict]
        paragraphs += [f"*{heading} ({len(names)}):* {', '.join(names)}."] if names else []
    return "\n\n".join(textwrap.fill(paragraph, 120, break_on_hyphens=False) for paragraph in paragraphs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=MODEL_TYPES)
    parser.add_argument("--from", dest="first", default="", metavar="MODEL_TYPE")
    parser.add_argument("--docs", action="store_true")
    parser.add_argument("--model-impl", default="auto", choices=["auto", "transformers"])
    arguments = parser.parse_args()
    if unknown := set(arguments.model_types) - set(MODEL_TYPES):
        parser.error(f"no causal family is named {', '.join(sorted(unknown))}")
    names = [name for name in arguments.model_types if name >= arguments.first]
    if arguments.docs and (names != MODEL_TYPES or arguments.model_impl != "auto"):
        parser.error("--docs takes no other arguments")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()

    results = {}
    for name in names:
        results[name] = verdict, detail = check(name, arguments.model_impl)
        print(f"{name:26} {verdict:10} {detail}", flush=True)
    counts = Counter(result.verdict for result in results.values())
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    if counts[WRONG]:
        sys.exit(1)
    if arguments.docs:
        marked = r"(?<=<!-- sweep -->\n).*(?=<!-- end of sweep -->)"
        _DOCS.write_text(re.sub(marked, listing(results) + "\n", _DOCS.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    main()
