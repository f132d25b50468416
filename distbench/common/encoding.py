"""Asks charset_normalizer for the encoding of a file, from a sample of its start."""

import re
from math import inf

from charset_normalizer import from_bytes

HEAD_BYTES = 2**22  # a corpus may be larger than memory
# The candidates, as users know them. Given all that it has, the library takes short text for rare encodings.
NAMES = {
    "ascii": "UTF-8",
    "utf_8": "UTF-8",
    "utf_16": "UTF-16",
    "utf_16_le": "UTF-16",
    "utf_16_be": "UTF-16",
    "utf_32": "UTF-32",
    "cp1252": "Windows-1252",
    "cp932": "Shift-JIS",
    "gb18030": "GBK",
    "euc_kr": "EUC-KR",  # not its superset cp949, which much Shift-JIS fits as well
    "cp1251": "Windows-1251",
    "koi8_r": "KOI8-R",
}
_WIDE = ("utf_16", "utf_16_le", "utf_16_be", "utf_32")
_FIRST_BYTES = 4096
_MOST_MESS = 0.5  # by the library's measure; a file of token ids has more
_LONG_ASCII = re.compile(rb"(?<![\t\n\r -~])([\t\n\r -~]{64})[\t\n\r -~]+([\t\n\r -~]{64})")
_FIRST_DIGIT = ord("0")  # no smaller byte is part of a longer character, except in the wide encodings


def find_encoding(head: bytes) -> str | None:
    """A key of NAMES, or None if the bytes are text in none of them."""
    matches = from_bytes(_sample(head), threshold=inf, cp_isolation=[*NAMES], preemptive_behaviour=False)
    # The library ranks by looks alone, and so would read the UTF-8 of "ações" as Korean. Of its matches,
    # UTF-8 therefore comes first however messy it looks, unless it has the null bytes of binary data.
    by_name = {name: match for match in matches for name in match.could_be_from_charset}
    has_nulls = b"\0" in head[:_FIRST_BYTES]
    if by_name.keys() & {"ascii", "utf_8"} and not has_nulls:
        return "utf_8"
    best = matches.best()
    if (
        best is None
        or (best.chaos > _MOST_MESS and not best.bom)
        or (has_nulls and best.encoding not in _WIDE)
    ):
        return None
    return "cp1252" if "cp1252" in by_name and by_name["cp1252"].chaos <= best.chaos else best.encoding


def _sample(head: bytes) -> bytes:
    """Shortens long runs of ASCII, since the library probes a few places and would miss a rare accent."""
    # Half a character at the end, from our cut or from `head -c`, would rule the right encoding out.
    if len(head) == HEAD_BYTES and head[-1] >= 0x80:  # Chinese may go on without a space; this suits UTF-8
        head = head.rstrip(bytes(range(0x80, 0xC0)))[:-1]
    ends = (len(head), *range((len(head) - 1) // 4 * 4, max(0, len(head) - 2**16), -4))
    whole = head[: next((end for end in ends if end and head[end - 1] < _FIRST_DIGIT), None)]
    return _LONG_ASCII.sub(rb"\1\2", head if whole.isascii() else whole)
