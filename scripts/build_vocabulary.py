"""Select the vocabulary of negative labels: src/pnps/scorers/vocabulary.txt.

    python scripts/build_vocabulary.py WORDNET

WORDNET is the directory of WordNet 3.0's database files. Run build_texts.py afterwards.
"""

import math
import re
import sys
from collections import Counter
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from pnps.encoders import DEFAULT_BACKBONE, Checkpoint

OUTPUT_PATH = Path(__file__).parents[1] / "src" / "pnps" / "scorers" / "vocabulary.txt"
# WordNet's lexicographer files of visible things, and the word count of each.
QUOTAS = {
    "04": 150,  # acts
    "05": 1600,  # animals
    "06": 3300,  # artifacts
    "07": 80,  # attributes
    "08": 120,  # body parts
    "10": 200,  # communication
    "11": 40,  # events
    "13": 700,  # food
    "15": 150,  # locations
    "17": 350,  # natural objects
    "18": 250,  # people
    "19": 60,  # phenomena
    "20": 800,  # plants
    "25": 100,  # shapes
    "27": 200,  # substances
}
ADJECTIVE_COUNT = 1500
# An adjective covers more with a broad noun (Chen et al., 2024, "Conjugated Semantic Pool").
BROAD_NOUNS = ["pattern", "surface", "scene", "object", "place", "structure", "landscape", "thing"]
APPEARANCE_PATTERN = re.compile(
    r"\b(colou?r|shape|surface|pattern|texture|covered|marked|resembling|made of|stripe|spot|light)"
)


def read_records(path: Path) -> list[str]:
    return [line for line in path.read_text().splitlines() if not line.startswith(" ")]


def read_first_senses(wordnet: Path, part: str) -> dict[str, str]:
    """Return the data file's line for the most frequent sense of each lowercase word."""
    synsets = {line[:8]: line for line in read_records(wordnet / f"data.{part}")}
    senses = {}
    for fields in map(str.split, read_records(wordnet / f"index.{part}")):
        word, line = fields[0], synsets[fields[-int(fields[2])]]
        if re.fullmatch(r"[a-z]{3,}(_[a-z]+)?", word) and line.split()[4].split("(")[0] == word:
            senses[word.replace("_", " ")] = line
    # The pointer ";u" marks slang, slurs and trade names.
    return {word: line for word, line in senses.items() if " ;u " not in line}


def main(wordnet: Path) -> None:
    tokenizer = SentencePieceProcessor(
        str(Checkpoint.find(DEFAULT_BACKBONE).get_directory() / "spiece.model")
    )
    tag_counts: Counter[str] = Counter()
    for key, _, count in map(str.split, read_records(wordnet / "cntlist.rev")):
        tag_counts[key.partition("%")[0].replace("_", " ")] += int(count)

    def compute_familiarity(word: str, line: str) -> float:
        """Return a score in which the tokenizer's log-probability approximates web frequency."""
        log_probability = sum(map(tokenizer.get_score, tokenizer.encode(word)))
        return (
            log_probability + 2 * math.log1p(tag_counts[word]) + 3 * math.log1p(line.count(" ~ "))
        )

    words = []
    nouns = read_first_senses(wordnet, "noun")
    for file, quota in QUOTAS.items():
        candidates = [word for word, line in nouns.items() if line[9:11] == file]
        words += sorted(candidates, key=lambda word: -compute_familiarity(word, nouns[word]))[
            :quota
        ]
    adjectives = read_first_senses(wordnet, "adj")
    ranked = sorted(
        adjectives,
        key=lambda w: (
            -compute_familiarity(w, adjectives[w])
            - 20 * bool(APPEARANCE_PATTERN.search(adjectives[w]))
        ),
    )
    words += [
        f"{w} {BROAD_NOUNS[i % len(BROAD_NOUNS)]}" for i, w in enumerate(ranked[:ADJECTIVE_COUNT])
    ]
    licence = [line for line in (wordnet / "data.noun").read_text().splitlines() if line[0] == " "]
    notice = ["Words chosen from WordNet 3.0.", ""] + [
        line.strip().partition(" ")[2] for line in licence
    ]
    lines = [f"# {line}".strip() for line in notice] + sorted(set(words))
    OUTPUT_PATH.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
