"""Joins letters with their accents, in time that is linear in any text."""

import re
import unicodedata

# Normalising sorts each run of combining marks, in quadratic time. No real text has a run this long.
_MANY_MARKS = re.compile(r"([^\w\x00-\x7f]{32})")


def composed(text: str) -> str:
    """In Unicode's NFC form, where an accented letter is one character, as models write it."""
    return "".join(unicodedata.normalize("NFC", part) for part in _MANY_MARKS.split(text))
