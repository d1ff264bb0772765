"""Text to search terms, as Lucene's English analyser makes them."""

from functools import lru_cache

import regex
from bm25s.stopwords import STOPWORDS_EN
from nltk.stem.porter import PorterStemmer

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
