"""Finding a label in a text, such as a file name, regardless of case, accents and separators."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import pairwise

# Kana and CJK ideographs are written without separators, so each character is a token.
_CJK_CHARACTERS = r"\u3040-\u30ff\u3400-\u9fff"
_TOKEN_PATTERN = re.compile(rf"%20|\d+|[{_CJK_CHARACTERS}]|[^\W\d_{_CJK_CHARACTERS}]+")
_WORD_PATTERN = re.compile(r"[^\W_]+")
_SEPARATOR_PATTERN = re.compile(r"%20|[\W_]")
# A match cannot contain a directory separator, or the placeholder of a redacted label.
_BOUNDARY_PATTERN = re.compile("[/~]")

TextRange = tuple[int, int]
"""The start and stop index of a substring."""


@lru_cache(maxsize=4096)
def fold_text(text: str) -> str:
    """Return ``text`` without case, accents and separators: the form that ``Zoë Lee`` and ``zoe_lee`` share."""
    return _SEPARATOR_PATTERN.sub("", unicodedata.normalize("NFKD", text).casefold())


def iter_token_runs(text: str, max_length: int) -> Iterator[tuple[TextRange, str]]:
    """Yield the range and folded form of each run of whole tokens with up to ``max_length`` folded characters.

    Tokens end at separators, between letters and digits, and between the words of CamelCase. Runs are ordered by
    their start, the longest first.
    """
    tokens = [(start, stop, fold_text(text[start:stop])) for start, stop in _iter_token_ranges(text)]
    for token_index, (start, _, _) in enumerate(tokens):
        runs = []
        folded_run = ""
        for _, stop, folded_token in tokens[token_index : token_index + max_length]:
            folded_run += folded_token
            if len(folded_run) > max_length or _BOUNDARY_PATTERN.search(text, start, stop):
                break
            runs.append(((start, stop), folded_run))
        yield from reversed(runs)


def iter_word_runs(text: str, lengths: Collection[int]) -> Iterator[TextRange]:
    """Yield the range of each run of whole alphanumeric words in ``text`` that has one of the ``lengths``."""
    word_ranges = [match.span() for match in _WORD_PATTERN.finditer(text)]
    word_stops = {stop for _, stop in word_ranges}
    return ((start, start + length) for start, _ in word_ranges for length in lengths if start + length in word_stops)


def list_spellings(label: str) -> set[str]:
    """Return ``label`` in lower, upper and title case, with each common separator between its tokens."""
    tokens = [label[start:stop] for start, stop in _iter_token_ranges(label)]
    spellings = {label.lower(), label.upper(), label.title()}
    for convert_case in (str, str.lower, str.upper, str.title):
        converted_tokens = list(map(convert_case, tokens))
        spellings.update(separator.join(converted_tokens) for separator in ("", " ", "_", "-", "."))
    return spellings


def contains_tokens(text: str, folded_text: str) -> bool:
    """Return whether a run of whole tokens of ``text`` has the folded form ``folded_text``."""
    if folded_text not in fold_text(text):
        return False
    return any(folded_run == folded_text for _, folded_run in iter_token_runs(text, len(folded_text)))


def _iter_token_ranges(text: str) -> Iterator[TextRange]:
    """Yield the range of each token of ``text``, as `iter_token_runs` defines them."""
    for match in _TOKEN_PATTERN.finditer(text):
        word = match[0]
        if word == "%20":
            continue
        if word.isdigit() or word[1:].islower() or word.isupper():
            yield match.span()
            continue
        boundaries = [match.start() + index for index in range(1, len(word)) if _is_camel_case_boundary(word, index)]
        yield from pairwise([match.start(), *boundaries, match.end()])


def _is_camel_case_boundary(word: str, index: int) -> bool:
    """Return whether a token starts at ``word[index]``, as at the A of both ``withAnn`` and ``IMGAnn``."""
    return word[index].isupper() and (word[index - 1].islower() or word[index + 1 : index + 2].islower())
