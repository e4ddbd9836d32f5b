import unicodedata

import pytest

from rollout.chat.accents import composed


@pytest.mark.parametrize(
    "text", ["Vi\u1ec7t Nam, caf\u00e9", "\ud55c\uad6d\uc5b4" * 40, "\u2260 \u2026" * 50]
)
def test_real_text_is_in_nfc(text):
    assert composed(unicodedata.normalize("NFD", text)) == text


@pytest.mark.parametrize("marks", ["\u0301\u0323", "\u0f73\u0f75"])
def test_no_long_run_of_marks_is_sorted_at_once(marks, monkeypatch):
    lengths, normalise = [], unicodedata.normalize
    monkeypatch.setattr(
        unicodedata, "normalize", lambda form, text: lengths.append(len(text)) or normalise(form, text)
    )
    assert composed(f"a{marks * 25_000} is 12").endswith(" is 12")
    assert max(lengths) < 64
