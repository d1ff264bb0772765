"""BM25 on bm25s, with the parameters and the rounding of WebShop's Lucene index."""

from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import bm25s
import numpy as np
import regex
from bm25s.stopwords import STOPWORDS_EN
from nltk.stem.porter import PorterStemmer
from scipy.sparse import csr_array

# Unicode's word boundaries, which keep 3.5, 1,000 and it's whole. An emoji is a word.
_LETTER, _DIGIT = r"[\p{WB=ALetter}\p{WB=Hebrew_Letter}]", r"\p{WB=Numeric}"
_MARKS = r"[\p{WB=Extend}\p{WB=Format}\p{WB=ZWJ}]*"
_LINKS = rf"(?:\p{{WB=ExtendNumLet}}{_MARKS})*+"
_MIDDLE = r"\p{WB=MidNumLet}\p{WB=Single_Quote}"

# Lucene's Unicode 12 counts stars and other dingbats that later versions do not.
_EMOJI = (
    r"\p{Extended_Pictographic}"
    r"\u2605\u2607-\u2612\u2614-\u2685\u2690-\u2705\u2708-\u2712\u2763-\u2767"
)
_RUN = (
    rf"{_LETTER}{_MARKS}(?:[\p{{WB=MidLetter}}{_MIDDLE}]{_MARKS}(?={_LETTER}))?"
    rf"|{_DIGIT}{_MARKS}(?:[\p{{WB=MidNum}}{_MIDDLE}]{_MARKS}(?={_DIGIT}))?"
)
_WORD = regex.compile(
    rf"{_LINKS}(?:(?:{_RUN}){_LINKS})+"
    rf"|(?:[\p{{WB=Katakana}}\p{{Line_Break=SA}}]{_MARKS})+"
    rf"|(?:[\p{{Han}}\p{{Hiragana}}{_EMOJI}]|\p{{RI}}{{2}}){_MARKS}"
)
_STOP_WORDS = frozenset(STOPWORDS_EN)
_PORTER = PorterStemmer(PorterStemmer.MARTIN_EXTENSIONS)


def analyse(text: str) -> list[str]:
    return list(filter(None, map(_term, _WORD.findall(text))))


@lru_cache(maxsize=1 << 18)
def _term(word: str) -> str:
    word = word.lower().removesuffix("'s").removesuffix("\u2019s")
    return "" if word in _STOP_WORDS else str(_PORTER.stem(word))


_HITS = 50
_K1, _B = 0.9, 0.4
_EXACT_LENGTHS = 24


def _as_lucene_stores_it(length: int) -> int:
    """In one byte: what is beyond the first few keeps only its top four bits."""
    beyond = max(length - _EXACT_LENGTHS, 0)
    lost_bits = max(beyond.bit_length() - 4, 0)
    return length - beyond + (beyond >> lost_bits << lost_bits)


class _LuceneWeights(bm25s.BM25):  # type: ignore[misc]
    """With exact lengths, half of all result pages would be in another order than WebShop's."""

    def build_index_from_ids(
        self, unique_token_ids: Sequence[int], corpus_token_ids: Sequence[Any], **_: Any
    ) -> dict[str, Any]:
        lengths, terms = list(map(len, corpus_token_ids)), np.concatenate(corpus_token_ids)
        counts = csr_array(
            (np.ones(len(terms), np.float32), terms, np.cumsum([0, *lengths])),
            shape=(len(lengths), len(unique_token_ids)),
        ).tocsc()
        counts.sum_duplicates()
        holders = np.diff(counts.indptr)
        rarity = np.log1p((len(lengths) - holders + 0.5) / (holders + 0.5)).astype(np.float32)
        relative = np.array([*map(_as_lucene_stores_it, lengths)]) / np.mean(lengths)
        damping = (_K1 * (1 - _B + _B * relative)).astype(np.float32)[counts.indices]
        self.nonoccurrence_array = None
        return {
            "data": np.repeat(rarity, holders) * counts.data / (counts.data + damping),
            "indices": counts.indices,
            "indptr": counts.indptr,
            "num_docs": len(lengths),
        }


def build_index(texts: Iterable[str], folder: Path) -> None:
    vocabulary: dict[str, int] = {}
    documents = [
        array("i", (vocabulary.setdefault(term, len(vocabulary)) for term in analyse(text)))
        for text in texts
    ]
    index = _LuceneWeights(k1=_K1, b=_B, method="lucene")
    index.index((documents, vocabulary), show_progress=False)
    index.save(folder, show_progress=False)


class Index:
    """Mapped from disk, so that opening a large one costs little."""

    def __init__(self, folder: Path, asins: list[str]) -> None:
        self._index = bm25s.BM25.load(folder, mmap=True, show_progress=False)
        self._asins = asins

    def search(self, query: str) -> list[str]:
        if not (terms := self._index.get_tokens_ids(analyse(query))):
            return []
        scores = self._index.get_scores_from_ids(terms)
        lowest = np.partition(scores, -_HITS)[-_HITS] if len(scores) > _HITS else 0
        found = np.flatnonzero((scores >= lowest) & (scores > 0))
        return [asin for _, asin in sorted((-scores[at], self._asins[at]) for at in found)[:_HITS]]
