"""Reads the unit after a value, so that 8 m is not taken for 8 cm. No unit is converted."""

import re

_SPELLINGS = """
    nm nanometer nanometre; µm micrometer micrometre micron; mm millimeter millimetre; dm decimeter decimetre;
    cm centimeter centimetre; m meter metre; km kilometer kilometre; in inch inches; ft foot feet; yd yard;
    mi mile; acre; ha hectare; µg microgram; mg milligram; g gram; kg kilogram kilo; ton tonne; oz ounce;
    lb lbs pound; ml milliliter millilitre; l liter litre; gal gallon; qt quart; pint; cup; µs microsecond;
    ms millisecond; s sec second; min minute; h hr hrs hour; day; week; month; yr year; dollar; cent; euro;
    n newton; kn; j joule; kj; w watt; kw; v volt; kv; mv; hz hertz; khz; mhz; pa pascal; kpa; mol mole;
    cal calorie; kcal; rad radian; c celsius; f fahrenheit; k kelvin; kb; mb; gb; am; pm; north; south; east;
    west
"""
UNITS = {
    spelling: names[0]
    for names in map(str.split, _SPELLINGS.split(";"))
    for name in names
    for spelling in ([name, f"{name}s"] if len(name) > 2 else [name])
}
_POWERS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cubed": 3}
_PART = re.compile(r"\^\{?(?P<power>-?\d)\}?|\\cdot|[^\W\d_]++|[^\s(){}°-]")
Unit = dict[str, int]
"""The power of each of its parts."""


def read_unit(text: str) -> Unit:
    """The one that the text opens with. Empty if it opens with none that is known."""
    text = text.lower().replace("\u03bc", "µ").replace("mph", "mi/h").replace("kph", "km/h")
    unit: Unit = {}
    last, sign, next_power = "", 1, 1
    for part in _PART.finditer(re.sub(r"\bin (?=\w)", "; ", text)):  # "in all" is no inch
        word = part[0]
        if last and (part["power"] or word in ("squared", "cubed")):
            unit[last] *= int(part["power"] or _POWERS[word])
        elif word in _POWERS:
            next_power = _POWERS[word]
        elif last and word in ("/", "per"):
            sign = -1
        elif word in UNITS:
            last = UNITS[word]
            unit[last], next_power = unit.get(last, 0) + sign * next_power, 1
        elif word not in (r"\cdot", "degree", "degrees"):
            break
    return unit


def units_differ(given: Unit, expected: Unit) -> bool:
    """One may be left out, or cut short: 5 miles answers "how many miles per hour?"."""
    return not (given.items() <= expected.items() or expected.items() <= given.items())
