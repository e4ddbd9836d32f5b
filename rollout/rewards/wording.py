"""Whether the words around a value leave it as it is.

What leads up to a value must be known to state it, as "is" and "makes" are. What follows it is usually a
noun, and nouns cannot be listed. The words that speak of numbers can, so a noun is any word but those.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

from rollout.rewards.notation import SCALES, Formula, plain, without_text_commands
from rollout.rewards.units import UNITS

MOST_CHARACTERS = 300  # on each side of a value, so that the time stays linear


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# What may lead up to a value.
_COPULAS = _words(
    "is are was were am equals it's that's there's he's she's es son est sont ist sind é são è sono "
    "равен равна равно это"
)
_VERBS = _words(
    """acquire add amount answer arrive ate attend average award bake be became become been being bike blew
    blow book borrow bought break bring broke brought build built burn buy calculate came carry catch
    caught charge chew choose chop chose clean climb collect come complete compute consist consume contain
    contribute converge cook cost count cover craft create cut cycle delete deliver deposit did dig do does
    donate done download drank draw drew drink drive driven drop drove dug earn eat eaten employ equal
    estimate evaluate exercise expect fed feed fill find finish fit fix flew fly fold found gain gather
    gave generate get give given go goes got gotten grab grew grow grown had harvest has haul have held
    hike hire hit hold include install invest invite jog juggle jump keep kept kill knit laid land last lay
    leave left lift lose lost made make manufacture mean measure memorize mend miss mix move mow need
    obtain offer open order owe own pack paid paint pass pay perform pick place plant play pour practice
    prepare print process produce provide pull pump purchase put rain raise ran reach read receive reduce
    remain remove rent repair represent require result retrieve return ride rode round run save saw score
    see sell send sent serve sew share show simplify skip sleep slept sold solve spend spent spill spot
    stay store study sum swam swim swum take taken tally tap teach threw throw took total trade transport
    travel turn type upload use visit wait walk want wash watch weigh went win won work worth wrap write
    written wrote yield"""
)
_VERBS_WITH_TWO_OBJECTS = _words(
    "bring brought buy bought charge cost earn gave give leave left lend lent make made offer owe paid pay "
    "save sell send sent sold take took"
)
_QUANTITIES = _words(
    """age allowance amount angle answer area average balance bill bonus budget capacity change charge
    commission cost count density deposit depth difference discount distance domain duration earnings
    elevation equation expense expression fee function gain grade height income increase interest interval
    investment length line loss mass matrix maximum mean minimum number pace page payment percentage
    perimeter period point price probability profit quantity radius range rate ratio remainder result
    revenue salary sales savings score set size slope solution speed sum temperature time tip total value
    vector volume weight width"""
)
_FILLERS = _words(
    """a an the about approx approximately roughly around exactly precisely just only simply still now also
    then thus therefore hence so indeed actually clearly definitely finally currently already again all
    each additional extra another remaining altogether initially originally usd eur gbp rs inr"""
)
_SHORT_SCALE = re.compile(r"\d\s*(?:[KMB]\s+(?:[a-z]{3,}s|people)|m\s+(?:dollars|euros|people))\b")
_PREPOSITIONS = _words("after at by during for in into on per with within")
_AUXILIARIES = _words("can could must shall should will would to of up down out back off away going even")

# What ends the part of a sentence that names the value, and begins its circumstances or its reasons.
_CIRCUMSTANCES = _PREPOSITIONS | _words(
    "across among are as because before between compared each every from if of over since so than that "
    "through throughout to until were when where which while who"
)
_BEGINS_A_PREDICATE = _words("can could did do does had has have is was will would")
_PUNCTUATION = frozenset(".,;:()[]/-!'\u2014")

# What speaks of a number, or of whether it holds.
_NUMBER_WORDS = frozenset({*SCALES, *(f"{scale}s" for scale in SCALES)}) | _words(
    """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
    seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety tens half halves thirds
    fourths fifths sixths sevenths eighths ninths tenths twelfths hundredths thousandths millionths grand mil
    gross thou mn mln bn lakh lakhs crore crores quadrillion infinity pi mille millones millions milliard
    millionen tausend тысяч тысячи миллионов"""
)
_OPERATIONS = _words(
    """plus minus negative negated twice thrice double doubled triple tripled quadrupled halved squared cubed
    factorial root power multiplied divided divisible subtracted mod modulo reversed inverted backwards
    binary octal hex hexadecimal"""
)
_BOUNDS = _words("above below beyond under least most max tops ish almost nearly upwards too")
_NEGATIONS = _words("not no never cannot neither nor except wrong incorrect false impossible")
_DOUBTS = _words("maybe perhaps possibly might unlikely unless doubt")
_CHANGES = _NUMBER_WORDS | _OPERATIONS | _BOUNDS | _NEGATIONS | _DOUBTS

_DISOWNED = re.compile(
    r"\b(?:(?:not|never|cannot) (?:\w+ )?(?:think|believe|true|sure|certain|mean|the case)"
    r"|(?:false|wrong|untrue|impossible|doubt) (?:that|to say)|no way)\b[^,;:]*\Z"
    r"|\b(?:wrong|incorrect|(?:twice|double|half|times|than|minus|plus|doubt)(?: of)? the)(?: final)? answer"
    r"(?: is)?[ :]*\Z"
    r"|\b(?:(?<!or )not|never|cannot|than|except|anything but)(?: be| equal(?: to)?)?[ :(]*\Z"
    r"|\b(?:twice|minus|negative|could be|may be|is point|is a (?:minimum|maximum) of|off by)\Z"
)
_TAKEN_BACK = re.compile(
    r"\b(?:(?:or|and) (?:more|less|fewer|so|not|up|over|above|below|under|higher|lower|greater|some\w*"
    r"|change)"
    r"|at (?:the |a )?(?:very )?(?:least|most|best|worst|minimum|maximum)"
    r"|give or take|or thereabouts"
    r"|(?:is|was|be) (?:wrong|incorrect|false|too)|not (?:the answer|right|correct|it))\b"
)
_COMPUTED_FURTHER = re.compile(
    r"\b(?:times (?:\w+ than |as \w+ as )?(?:that|this|itself)|times the|"
    r"to the (?:\w+ )?(?:power|\w+th|second|third)(?: of\b|\Z)"
    r"|in (?:base|binary|octal|hex\w*|reverse|(?:hundred|thousand|\w+illion)s)|(?:added|raised) to"
    r"|(?:plus|minus|times|by) \d)\b"
    r"|\A(?:(?:in|de)creased|reduced|short of|out of|away from|off|m(?:in|ax)imum\Z)\b"
    r"|[十百千万亿倍半]|以[上下]|多\Z"
)
_GOES_ON_FROM_A_BOX = re.compile(rf"(?:\^\{{?\d|[-+*/] ?\d|\\times|(?:{'|'.join(SCALES)})\b)[^=\n]*+(?!=)")
_COMPARED = re.compile(r"(?:more|less|fewer|greater|smaller|larger|higher|lower) than\b")
_TOKEN = re.compile(r"\\[a-zA-Z]++|\d++(?>(?:[.,]\d++)*)|[^\W\d_]++(?>(?:['-][^\W\d_]++)*)|[^\s*_\"#{}\\]")
_SENTENCE_END = re.compile(r"[.!?](?:\s|\Z)|\n")
_STATES_IN_CHINESE = re.compile(r"(?<![不非没])(?:是|为|等于|有|共|要|了|剩下?|得到?|は)\Z")


def are_stated(text: str, values: Sequence[Formula]) -> bool:
    """Whether a `plain` text gives these formulas, which follow one another, just as they are written."""
    if values[0].text == text:
        return True
    if _SHORT_SCALE.search(text, values[-1].start, values[-1].end + 30):  # "12 K views" are no kelvins
        return False
    for first, second in pairwise(values):
        if any(map(_changes_a_value, _tokens(text[first.end : second.start]))):
            return False
    before = _sentence_before(text[: values[0].start])
    if "=" in values[0].text:  # the words may belong to its left side, as in "5 more than 7 = 12"
        is_led_up_to = before[-1:] != ["not"]
    else:
        is_led_up_to = _leads_up_to_a_value(before) and not _DISOWNED.search(" ".join(before))
    return is_led_up_to and _DOUBTS.isdisjoint(before) and _leaves_a_value(before, text[values[-1].end :])


def is_disowned(before: str, after: str) -> bool:
    """Whether the sentence around a marked answer denies it, as in "It is not \\boxed{12}"."""
    if re.search(r"(?<![\w-])-\Z", before):
        return True
    before, after = plain(before[-MOST_CHARACTERS:]), plain(after[:MOST_CHARACTERS].partition("\n")[0])
    following = " ".join(_tokens(_SENTENCE_END.split(after, maxsplit=1)[0]))
    if _TAKEN_BACK.match(following) or _GOES_ON_FROM_A_BOX.match(after):
        return True
    return _DISOWNED.search(" ".join(_sentence_before(before))) is not None


def _tokens(text: str) -> list[str]:
    text = without_text_commands(text).lower().replace("\u2019", "'").replace("n't", " not")
    return _TOKEN.findall(re.sub(r"\^\{?-?\d\}?", "", text))


def _sentence_before(text: str) -> list[str]:
    """A value on a line of its own belongs to the sentence that leads to it."""
    *earlier, line = _SENTENCE_END.split(text[-MOST_CHARACTERS:])
    if earlier and not _tokens(line):
        unfinished = _tokens(_SENTENCE_END.split(text[-MOST_CHARACTERS:].rstrip())[-1])
        return [*unfinished, ":"] if unfinished else []
    return _tokens(line)


def _is_one_of(word: str, stems: frozenset[str]) -> bool:
    stem = re.sub(r"(?:ing|ed|es|s)\Z", "", word)
    return not stems.isdisjoint((word, stem, f"{stem}e", re.sub(r"(.)\1\Z", r"\1", stem), f"{stem[:-1]}y"))


def _changes_a_value(word: str) -> bool:
    """A compound such as one-half does, and one such as one-dollar does not."""
    return word == "times" or all(part in _CHANGES for part in word.split("-"))


def _leads_up_to_a_value(before: list[str]) -> bool:
    words = list(before)
    while words and words[-1] in _FILLERS:
        words.pop()
    if not words or _STATES_IN_CHINESE.search(words[-1]):
        return True
    *earlier, last = words
    previous = earlier[-1] if earlier else ""
    if last in _COPULAS:
        return previous not in ("no", "não", "non", "не")
    if _changes_a_value(last):
        return False
    if last in ("=", "≈", ":", ",", "(", "\u2014"):
        return previous not in ("least", "most", "<", ">")
    if last == "or":  # "120 minutes, or 2 hours"
        return previous in (",", "(")
    if last == "of":
        is_known = _is_one_of(previous, _QUANTITIES) and not any(map(_changes_a_value, earlier[-4:]))
    elif last in ("to", "up", "down", "out", "back", "off", "away"):  # "adds up to", but not "has up to"
        is_a_limit = (previous, last) == ("up", "to") and not re.search(
            r"(?:add|sum|round)\w* up\Z", " ".join(earlier)
        )
        verbs = [word for word in earlier if word not in _AUXILIARIES][-1:]
        is_known = not is_a_limit and any(_is_one_of(verb, _VERBS) for verb in verbs)
    elif last in _PREPOSITIONS or last == "that":
        is_known = not _changes_a_value(previous)
    else:
        is_known = _is_one_of(last, _VERBS | _QUANTITIES) or _ends_with_a_receiver(words)
    return is_known and not _is_negated(earlier)


def _ends_with_a_receiver(words: list[str]) -> bool:
    """As in "It costs him 12" and "She gives each child 12"."""
    for length in (1, 2):
        if len(words) > length and _is_one_of(words[-length - 1], _VERBS_WITH_TWO_OBJECTS):
            *determiner, receiver = words[-length:]
            is_a_name = (
                receiver.isalpha() and not _changes_a_value(receiver) and receiver not in _CIRCUMSTANCES
            )
            is_determined = set(determiner) <= {"the", "each", "every", "his", "her", "their"}
            return is_a_name and is_determined and not _is_negated(words[:-length])
    return False


def _is_negated(words: list[str]) -> bool:
    """Whether the verbs that they end with are. In "those who did not pass paid 12" they seem to be."""
    for word in reversed(words):
        if not (word in _FILLERS or word in _AUXILIARIES or _is_one_of(word, _VERBS | _QUANTITIES)):
            return word in _NEGATIONS or word == "or"  # "less than or equal to"
    return False


def _leaves_a_value(before: list[str], text: str) -> bool:
    text = text[:MOST_CHARACTERS]
    end = _SENTENCE_END.search(text)
    if end and (end[0].startswith("?") or re.match(r"(?i)\s*(?:or|plus|minus|not)\b", text[end.end() :])):
        return False
    words = _tokens(text[: end.start()] if end else text)
    if words[:1] == ["k"] and "K" not in text[:12]:  # thousands, not kelvins
        return False
    if not words and before[-1:] in (["after"], ["within"]):  # unlike "after 12 days"
        return False
    sentence = " ".join(words)
    claim = re.split(r"\b(?:because|since|as|who)\b", sentence)[0]  # a reason may speak of other numbers
    if (
        _TAKEN_BACK.search(claim)
        or _COMPUTED_FURTHER.search(claim.partition("which")[0])
        or not _DOUBTS.isdisjoint(words)
    ):
        return False
    # "Tina made 140 more than Marvin" states 140, and "It is 140 more than that" does not.
    if _COMPARED.match(sentence) and set(before[-2:]) <= {"it", "answer", "result", "is"}:
        return False
    return _names_what_is_counted(words)


def _names_what_is_counted(words: list[str]) -> bool:
    for previous, word, following in zip(["", *words], words, [*words[1:], ""], strict=False):
        is_an_aside = previous in (",", "(") and word in ("or", "not") and following[:1].isdigit()
        if is_an_aside or (word == "(" and previous and following[:1].isdigit()):
            return True
        if word in _BEGINS_A_PREDICATE and previous.isalpha():  # "12 pupils did not pass"
            return True
        if word in _CIRCUMSTANCES:
            return not (
                word in ("over", "to", "by", "from", "per")
                and following in _NUMBER_WORDS
                and words[-1] == following
            )
        is_a_unit = word == "times" or (word in ("squared", "cubed") and previous in UNITS)
        is_a_noun = word[0].isalpha() and word not in ("or", "but") and not _changes_a_value(word)
        if not (is_a_unit or is_a_noun or word in _PUNCTUATION or word in (r"\cdot", "°")):
            return False
    return True
