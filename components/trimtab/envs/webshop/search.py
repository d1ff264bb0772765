"""Searches products with BM25, matching the analysis and rounding of WebShop's Lucene index."""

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

_MAX_HITS = 50
_K1, _B = 0.9, 0.4
_EXACT_LENGTHS = 24

# These follow Unicode's word boundaries, under which 3.5, 1,000, it's and an emoji are one word.
_LETTER, _DIGIT = r"[\p{WB=ALetter}\p{WB=Hebrew_Letter}]", r"\p{WB=Numeric}"
_MARKS = r"[\p{WB=Extend}\p{WB=Format}\p{WB=ZWJ}]*"
_LINKS = rf"(?:\p{{WB=ExtendNumLet}}{_MARKS})*+"
_MIDDLE = r"\p{WB=MidNumLet}\p{WB=Single_Quote}"

# Lucene uses Unicode 12, where emoji include stars and other dingbats that later versions drop.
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


def _analyse(text: str) -> list[str]:
    """Splits text into stemmed, lower-case terms without stop words, as Lucene does."""
    return list(filter(None, map(_term, _WORD.findall(text))))


@lru_cache(maxsize=1 << 18)
def _term(word: str) -> str:
    word = word.lower().removesuffix("'s").removesuffix("\u2019s")
    return "" if word in _STOP_WORDS else str(_PORTER.stem(word))


def _quantise_length(length: int) -> int:
    """Rounds a document's length as Lucene does: the part above 24 keeps its top four bits."""
    beyond = max(length - _EXACT_LENGTHS, 0)
    lost_bits = max(beyond.bit_length() - 4, 0)
    return length - beyond + (beyond >> lost_bits << lost_bits)


class _LuceneBM25(bm25s.BM25):  # type: ignore[misc]
    """Uses Lucene's rounded lengths. With exact ones, half of all result pages change order."""

    def build_index_from_ids(
        self, unique_token_ids: Sequence[int], corpus_token_ids: Sequence[Any], **_: Any
    ) -> dict[str, Any]:
        lengths, terms = list(map(len, corpus_token_ids)), np.concatenate(corpus_token_ids)
        counts = csr_array(
            (np.ones(len(terms), np.float32), terms, np.cumsum([0, *lengths])),
            shape=(len(lengths), len(unique_token_ids)),
        ).tocsc()
        counts.sum_duplicates()
        doc_freq = np.diff(counts.indptr)
        idf = np.log1p((len(lengths) - doc_freq + 0.5) / (doc_freq + 0.5)).astype(np.float32)
        relative = np.array([*map(_quantise_length, lengths)]) / np.mean(lengths)
        length_norm = (_K1 * (1 - _B + _B * relative)).astype(np.float32)[counts.indices]
        self.nonoccurrence_array = None
        return {
            "data": np.repeat(idf, doc_freq) * counts.data / (counts.data + length_norm),
            "indices": counts.indices,
            "indptr": counts.indptr,
            "num_docs": len(lengths),
        }


def build_index(texts: Iterable[str], folder: Path) -> None:
    """Indexes one document for each text, and saves the index in `folder`."""
    vocabulary: dict[str, int] = {}
    documents = [
        array("i", (vocabulary.setdefault(term, len(vocabulary)) for term in _analyse(text)))
        for text in texts
    ]
    index = _LuceneBM25(k1=_K1, b=_B, method="lucene")
    index.index((documents, vocabulary), show_progress=False)
    index.save(folder, show_progress=False)


class Index:
    """Searches a saved index, which is memory-mapped so that even a large one opens quickly."""

    def __init__(self, folder: Path, asins: list[str]) -> None:
        self._index = bm25s.BM25.load(folder, mmap=True, show_progress=False)
        self._asins = asins

    def search(self, query: str) -> list[str]:
        """Returns the ASINs of up to 50 matching products, best first."""
        if not (terms := self._index.get_tokens_ids(_analyse(query))):
            return []
        scores = self._index.get_scores_from_ids(terms)
        lowest = np.partition(scores, -_MAX_HITS)[-_MAX_HITS] if len(scores) > _MAX_HITS else 0
        found = np.flatnonzero((scores >= lowest) & (scores > 0))
        return [asin for _, asin in sorted((-scores[i], self._asins[i]) for i in found)[:_MAX_HITS]]
