"""The built-in rewards' reading of a reply, and their comparison of answers."""

import unicodedata
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout import RolloutError
from rollout.data.examples import Example
from rollout.rewards.built_in import exact, final_answer, gsm8k, math, well_formed
from rollout.rewards.references import reference_of
from rollout.rewards.trial import MOST_ANSWERS, unearnable_notes, why_unearnable

FORMAT = r"<think>.*</think>\s*<answer>.*</answer>"
seeded = settings(derandomize=True, deadline=None, max_examples=150)

# A response, an answer that it earns or None, and answers that it does not.
NUMERIC = [
    # Thinking
    (r"<think>So \boxed{14}? Let me see", None, "14"),
    ("<think>\nIt is 14\n#### 14", None, "14"),
    ("<think>14</think>", None, "14"),
    ("<think>a</think>Hm.<think>It is 14", None, "14"),
    ("<think>#### 12, or not.</think>It comes to 15.", "15", "12"),
    (r"So \boxed{12}.</think>It comes to 15.", "15", "12"),
    (r"<think>a</think>\boxed{15}<think>or \boxed{12}</think>", "15", "12"),
    # Tool calls
    ('<tool_call>{"name": "f", "arguments": {"x": 36}}</tool_call>', None, "36"),
    ('<tool_call>{"name": "f", "arguments": {"x": 36', None, "36"),
    ('{"name": "f", "parameters": {"x": 36}}', None, "36"),
    ('It is 5.<tool_call>{"name": "f", "arguments": {"x": 36}}</tool_call>', "5", "36"),
    # Marks
    ("#### Part 2: costs\nEach is 8.\nHe pays 64.", "64", "2 8"),
    ("#### 1. Costs\nHe pays 64.", "64", "1"),
    ("#### 2019 sales\nSo \\boxed{64}", "64", "2019"),
    ("### Step 3\n#### Final Answer\n**64**", "64", "3"),
    ("#### 33.", "33", "3"),
    ("####\n33", "33", "3"),
    ("#### 33\nThat took 2 steps.", "33", "2"),
    ("#### 72 clips in 2 months", "72", "2"),
    ("#### She can juggle 13 objects in total after 5 weeks.", "13", "5"),
    ("#### Her height after 10 years will be 50 inches.", "50", "10"),
    ("#### $720\n#####", "720", "72"),
    ("It is 15 (####)", "15", "1"),
    (r"$\boxed{#### 110}$", "110", "11"),
    ("#### 48 + 24 = 72", "72", "48"),
    ("<answer>It takes 9 days</answer>", "9", "8"),
    ("<answer>After 3 weeks he has $9.</answer>", "9", "3"),
    ("Use <answer> tags. <answer>\n9\n</answer> 2 more", "9", "2"),
    (r"<answer>So 3 + 6 is \boxed{9}</answer>", "9", "3 6"),
    (r"Put it in \boxed{}. So \boxed {9}, in 2 steps", "9", "2"),
    (r"\boxed{9}, I said: \boxed{9.0}", "9", "90"),
    ("\\boxed{9}\n#### 9", "9", "90"),
    (r"\boxed{x = 9}", "9", "8"),
    ("Answer: 8", "8", "9"),
    ("**Answer:** $8$\n\nThat took 3 steps.", "8", "3"),
    ("Answer: 16 - 3 = 13\nTwice that is 26.", "26", "13"),
    ("The answer is 47 plus 6, which is 53.", "53", "47 6"),
    ("The answer is 12. Wait, it is 15.", "15", "12"),
    ("It is 15, not 12.", "15", "12"),
    ("The answer is 8!", "8", "9"),
    ("The total is:\n- $18", "18", "-18"),
    ("La respuesta es 5.", "5", "6"),
    ("#### 5 TVs", "5", "6"),
    ("#### 5 t-shirts", "5", "6"),
    ("#### 5 p.m.", "5", "6"),
    ("47 + 6 = 53", "53", "47 6"),
    ("The sum of 47 and 6 is 53.", "53", "47 6"),
    ("She earns $5 a day.", "5", "1"),
    ("The area is 24 cm^2.", "24", "2"),
    ("The area is 24 m².", "24", "2"),
    ("It takes 120 minutes, or 2 hours.", "2", "3"),
    ("答案是-5。", "-5", "5"),
    # Parts of a value
    (r"\boxed{\frac{3}{7}}", "3/7", "3 7"),
    ("It is 3/7.", r"\frac{6}{14}", "3 7"),
    (r"Answer: 8\pi", None, "8"),
    (r"The area is 8π", None, "8"),
    (r"So it is $8\sqrt{2}$.", None, "8 2"),
    (r"\boxed{8x}", None, "8"),
    (r"\boxed{2^{8}}", None, "8 2"),
    (r"\boxed{3 + 4}", None, "3 4"),
    (r"\boxed{x > 3}", None, "3"),
    (r"\boxed{x \le 3}", None, "3"),
    (r"\boxed{5!}", None, "5"),
    (r"\boxed{\frac{1}{0}}", None, "1 0"),
    (r"\boxed{5 \text{ million}}", "5000000", "5000"),
    ("#### $4 million", "4000000", "4 4000"),
    # Hedges
    (r"\boxed{3 \text{ or } 4}", None, "3 4"),
    (r"\boxed{3 \text{ or 4}}", None, "3 4"),
    (r"\boxed{3 \text{ days}, 4 \text{ days}}", None, "3 4"),
    (r"\boxed{3, 4}", None, "3 4"),
    (r"\boxed{x = 3, y = 4}", None, "3 4"),
    (r"\boxed{3} or \boxed{\text{none}}", None, "3"),
    (r"\boxed{x=3,x=4}", None, "3 4"),
    (r"\boxed{3 \quad 4}", None, "3 4 7"),
    (r"\boxed{3 \text{ but it might be } 4}", None, "3 4"),
    (r"\boxed{\text{more than } 3}", None, "3"),
    (r"\boxed{\pm 3}", None, "3 -3"),
    (r"\boxed{3} or \boxed{4}", None, "3 4"),
    ("\\boxed{3}\n\nIt may be otherwise.\n\n\\boxed{4}", None, "3 4"),
    ("<answer>3</answer><answer>4</answer>", None, "3 4"),
    ("#### 3\n#### 4", None, "3 4"),
    ("#### 3 to 4", None, "3 4"),
    ("#### 3-4", None, "3 4 -4"),
    ("<answer>between 3 and 4</answer>", None, "3 4"),
    ("Answer: 3 or 4", None, "3 4"),
    ("It is 3 or 4.", None, "3 4"),
    ("It is 3 days, or maybe 4 days.", None, "3 4"),
    ("It is 3. Or perhaps 4.", None, "3 4"),
    ("It is 3/4, or 75%.", "0.75", "3"),
    # Spellings
    (r"\boxed{12\,500}", "12500", "12 500"),
    (r"\boxed{1,\!234,\!567}", "1234567", "1"),
    ("It costs 1,00,000 rupees", "100000", "0"),
    (r"\boxed{-\$8}", "-8", "8"),
    (r"\boxed{\$-8.50}", "-8.5", "8.5"),
    ("She has \u2212€8", "-8", "8"),
    (r"\boxed{3{,}5}", "3.5", "35 3"),
    (r"\boxed{2\frac{1}{2}}", "2.5", "1 2"),
    ("It is 2½ cups", "2.5", "2"),
    (r"\boxed{-\dfrac12}", "-0.5", "0.5"),
    (r"\boxed{0.1\overline{6}}", "1/6", "0.16"),
    (r"\boxed{0.333333}", "1/3", "0.3333333"),
    (r"\boxed{0.33}", None, "1/3"),
    (r"\boxed{30^\circ}", "30", "3"),
    (r"\boxed{\textbf{18}}", "18", "1"),
    (r"\boxed{9.8 \mathrm{~m} / \mathrm{s}^{2}}", "9.8", "2"),
    (r"\boxed{\text{18 dollars}}", "18", "1"),
    (r"\boxed{60\%}", "60", "6 6000"),
    (r"\boxed{60\%}", "0.6", "0.6%"),
    (r"\boxed{12.5 \text{ percent}}", "12.5%", "1250%"),
    (r"\boxed{60}", r"60\%", "61%"),
    (r"\boxed{4.1 \times 10^{20}}", "4.1e20", "4.1 4.1e21"),
    ("It is 4.1 \u00d7 10⁻²⁰ J", "4.1e-20", "4.2e-20 0"),
    (r"\boxed{10^{-3}}", "0.001", "10"),
    (r"\boxed{0.00000005}", "5e-8", "0.00000004 0"),
    (r"\boxed{12345678901234567891}", "12345678901234567891", "12345678901234567890"),
    # Lists of acceptable answers
    (r"\boxed{5}", '["4", "5"]', '["4","6"]'),
    (r"\boxed{5}", "[5]", "[6]"),
    (r"\boxed{4} \boxed{5}", '["4","5"]', '["4","6"]'),
]


@pytest.mark.parametrize("reward", [gsm8k, math])
@pytest.mark.parametrize(("response", "right", "wrong"), NUMERIC)
def test_numeric_answers(reward, response, right, wrong):
    assert right is None or reward(response, right) == 1
    assert [answer for answer in wrong.split() if reward(response, answer)] == []


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        (r"\boxed{2} and \boxed{9}", "2, 9", "2, 8"),
        (r"$\boxed{9}$, $\boxed{2}$", r"\{2, 9\}", "2, 9, 10"),
        (r"\boxed{x = 2 \text{ or } x = 9}", "9, 2", "9"),
        ("The roots are 2 and 9.", "$2$, $9$", "2, 8"),
        (r"\boxed{9, 2}", r"Either $\boxed{2}$ or $\boxed{9}$.", r"It is $\boxed{9}$."),
        (r"\boxed{3, -3}", r"\pm 3", "3"),
        (r"\boxed{x = 1, y = 2}", "y = 2, x = 1", "x = 2, y = 1"),
        (r"\boxed{10\%, 20\%}", "0.1, 0.2", "20"),
        (r"\boxed{x = 12.5\%}", r"\frac{1}{8}", "1.25"),
        (r"\boxed{(10\%, 5)}", "(10, 5)", "(5, 10)"),
        (r"Answer: 8\pi", r"8 \pi", r"4\pi"),
        ("The area is 8π square units.", r"8\pi", "8"),
        (r"Answer: $\frac{\sqrt{3}}{2}$.", r"\sqrt{3}/2", "3/2"),
        ("The final answer is:\n\\[\nx^2 + 1\n\\]", "1 + x^2", "1"),
        (r"\boxed{2\sqrt{2} \text{ cm}}", r"\sqrt{8}", "2"),
        (r"\boxed{5 \text{ cm}}", r"5 \text{ centimeters}", r"5 \text{ m}"),
        (r"\boxed{2h}", r"h \cdot 2", "3h"),
        (r"\boxed{2}", "1 + 1", "2h"),
        (r"\boxed{\sqrt{2} \approx 1.41}", r"\sqrt{2}", "2"),
        (r"\boxed{\sqrt{2} \approx 1.41}", "1.41", "1.42"),
        ("\\boxed{x^2\n+ 1}", "1 + x^2", "1"),
        ("\\begin{aligned}\nx &= 2 + 3 \\\\\n&= 5 \\end{aligned}", "5", "3"),
        (r"\boxed{2^{-20000}}", r"\frac{1}{2^{20000}}", "2^{-20001}"),
        (r"\boxed{3 : 4}", "3:4", "4:3"),
        (r"\boxed{(1.0000001, 2)}", "(1.00000010, 2)", "(1.0000002, 2)"),
        (r"\boxed{3.141593}", r"\pi", "3.14"),
        (r"\boxed{(4.1 \times 10^{20}, 1)}", "(4.1e20, 1)", "(4.1e21, 1)"),
        (r"\boxed{5 \times 10^{-8}}", "x = 0.00000005", "x = 0.00000004"),
        (r"\boxed{(0.00000005, 1)}", "(5e-8, 1)", "(0.00000004, 1)"),
        (r"\boxed{\frac{1}{2^{99}}}", "2^{-99}", r"\frac{1}{2^{100}}"),
        (r"\boxed{10^{-30}\pi}", r"\frac{\pi}{10^{30}}", r"2 \cdot 10^{-30}\pi"),
        (r"\boxed{[1, 2]}", "[1, 2]", "(1, 2)"),
        (r"\boxed{1}", "[1]", "[1, 2]"),
        (r"\boxed{\left( -\infty, 3 \right]}", r"(-\infty,3]", r"(-\infty,3)"),
        (r"\boxed{0.5}", r'["$\\frac{1}{2}$"]', r'["$\\frac{1}{3}$"]'),
        (r"\boxed{2n}", r"['$2 n$', '$n^2$']", r"['$3 n$']"),
        (r"\boxed{\begin{pmatrix} 1 \\ 0.5 \end{pmatrix}}", r"\begin{pmatrix}1\\1/2\end{pmatrix}", "1"),
        (r"\boxed{3 + 2\mathrm{i}}", "2i + 3", "5"),
        (r"\boxed{\text{(C)}}", "C", "D"),
        (r"\boxed{C}", r"\text{(C)}", r"\text{(D)}"),
        (r"\boxed{\text{East}}", "east", "seat"),
        (r"\boxed{2}", "The sum of 1 and 1 is 2.", r"\text{all primes except } 2"),
    ],
)
def test_mathematical_answers(response, right, wrong):
    assert (math(response, right), math(response, wrong)) == (1, 0)


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("<answer>Riga</answer>", '["Riga"]', '["Rome"]'),
        ("<answer>Rīga</answer>", '["Riga", "R\\u012bga"]', '["Riga", ""]'),
        ("<answer>Riga</answer>", "['Rīga', 'Riga']", "[Riga]"),
        ("<answer>Riga</answer>", "['Rīga' 'Riga']", "['Ri' 'ga']"),
        (r"\boxed{\text{Riga}}", "Riga", "riga"),
        ("It lies in Latvia.\nAnswer: Riga", "Riga", "Latvia"),
        ("The answer is Riga.", "The answer is Riga.", "The answer is Rome."),
        (unicodedata.normalize("NFD", "Besançon"), "Besançon", "Besancon"),
        ("Besançon", unicodedata.normalize("NFD", "Besançon"), "Besancon"),
        ("[1, 2, 3]", "[1, 2, 3]", "[3, 2, 1]"),
        ("1", "1.0", "[1, 2, 3]"),
        (r"\boxed{2} and \boxed{9}", "2, 9", "9, 2"),
        (r"\boxed{1{,}200}", "1200", "120"),
        (r"\boxed{5 \text{ cm}}", "5", "5 m"),
        ("1,000 km", "1000 km", "1000 m"),
        ("12", "12", "12 Monkeys"),
        ("007", "007", "7"),
        ("3 or 4", "3 or 4", "3"),
        ("<think>a</think>Riga", "<think>b</think>Riga", "a"),
        (
            '<tool_call>{"name":"f","arguments":{"a":1}}</tool_call>',
            '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>',
            '<tool_call>\n{"name": "f", "arguments": {"a": 2}}\n</tool_call>',
        ),
    ],
)
def test_exact_answers(response, right, wrong):
    assert (exact(response, right), exact(response, wrong)) == (1, 0)


@pytest.mark.parametrize("response", ["<think>Riga", "<answer>Riga</answer><answer>Rome</answer>", "", "[]"])
def test_no_answer_and_two_answers_are_not_exact(response):
    assert exact(response, '["Riga", "Rīga", ""]') == 0


@pytest.mark.parametrize("reward", [gsm8k, math, exact])
def test_a_list_that_is_stored_as_one_is_no_interval(reward):
    reference = reference_of(Example("?", "[1, 2.5]", "row 1", ground_truth=[1, 2.5]))
    assert [reward(f"\\boxed{{{value}}}", reference) for value in ("1", "2.50", "2")] == [1, 1, 0]


@pytest.mark.parametrize("answer", ["Paris", "3 or 4", "2x", "1/0", "", "[]", '["a"]', "3, 4", "Route 66"])
def test_gsm8k_refuses_an_answer_that_is_no_number(answer):
    with pytest.raises(RolloutError, match="needs an answer that is a number"):
        gsm8k("", answer)


def test_gsm8k_takes_brackets_after_a_number_for_an_aside():
    assert (gsm8k("#### 72 (48 + 24)", "72"), gsm8k("#### 72 (2) + 1", "72")) == (1, 0)


def test_the_final_answer_can_be_had_alone():
    assert final_answer(r"<think>\boxed{1}</think>So \boxed{1{,}200.5}.") == "1{,}200.5"


@pytest.mark.parametrize(
    ("response", "pattern", "reward"),
    [
        ("<think>\nSure.</think><answer>5</answer>", FORMAT, 1),
        ("Sure.</think><answer>5</answer>", FORMAT, 0),
        ("<think>a</think><answer>5</answer><answer>6</answer>", FORMAT, 0),
        ("<think>a</think><think>b</think><answer>5</answer>", FORMAT, 0),
        ("<think><think>a</think><answer>5</answer>", FORMAT, 0),
        ("<think>a</think><answer><b>5</b><b>6</b></answer>", FORMAT, 1),
        ("<code>a</code><code>b</code>", r"<code>(.|\n)*?<\/code>", 0),
        ("<step>a</step><step>b</step><end>", r"(?:<step>[^()]*</step>)+<end>", 1),
        ("<step>a</step><end><step>b</step><end>", r"(<step>.*</step>)+<end>", 0),
    ],
)
def test_the_format_reward(response, pattern, reward):
    assert well_formed(response, pattern) == reward


@st.composite
def spellings(draw, digits, places):
    """Of digits / 10**places."""
    whole, part = divmod(abs(digits), 10**places)
    decimals = f".{part:0{places}}" if places else ""
    first, *rest = str(abs(digits))
    mantissa, exponent = f"{first}.{''.join(rest) or 0}", len(rest) - places
    separator = draw(st.sampled_from([",", " ", r"\,", "{,}", r",\!", "\u202f", "'", ""]))
    grouped = f"{whole:,}".replace(",", separator) + decimals
    forms = [
        draw(st.sampled_from(["", "$", r"\$", "€"])) + grouped,
        f"{whole}{decimals or '.'}00",
        f"{abs(digits)}/{10**places}",
        rf"\{draw(st.sampled_from(['frac', 'dfrac']))}{{{3 * abs(digits)}}}{{{3 * 10**places}}}",
        f"{mantissa}{draw(st.sampled_from('eE'))}{exponent:+}",
        rf"{mantissa} \{draw(st.sampled_from(['times', 'cdot']))} 10^{{{exponent}}}",
        f"{mantissa} \u00d7 10^{exponent}",
    ]
    sign = draw(st.sampled_from("-\u2212")) if digits < 0 else ""
    return sign + draw(st.sampled_from(forms))


DIGITS = st.integers(-(10**4), 10**4) | st.integers(-(10**24), 10**24)
PLACES = st.sampled_from([0, 0, 1, 2, 8, 30])
UNITS = st.sampled_from(["", r" \text{ km}", " apples", r"\,\mathrm{cm}^2", r"\%"])
MARKS = [r"So $\boxed{@}$.", "<answer>@</answer>", "Add 1.\n#### @", "Add 1.\nAnswer: @"]
THOUGHTS = st.lists(st.sampled_from([r"\boxed{7}", "#### 8\n", "<answer>9</answer>", "or", "{", "1"])).map(
    " ".join
)


@seeded
@given(st.data(), DIGITS, PLACES, UNITS, THOUGHTS)
@pytest.mark.thorough
def test_a_number_in_any_spelling_equals_itself_and_no_neighbour(data, digits, places, unit, thought):
    for reward in (gsm8k, math, exact):
        frame = data.draw(st.sampled_from(MARKS if reward is exact else [*MARKS, "Of 2 parts, one is @."]))
        said = frame.replace("@", data.draw(spellings(digits, places)) + unit)
        response = f"<think>{thought}</think>{said}"
        answer = data.draw(spellings(digits, places))
        assert reward(response, answer) == 1
        assert reward(f"<think>{thought}{said}", answer) == 0
        for neighbour in {digits - 1, digits + 1, -digits, 10 * digits} - {digits}:
            is_its_share = unit == r"\%" and 100 * neighbour == digits
            assert reward(response, data.draw(spellings(neighbour, places))) == is_its_share


@seeded
@given(st.fractions(max_denominator=10**6), st.integers(1, 10**6))
def test_fractions_are_compared_exactly(value, nearness):
    other = value + Fraction(1, nearness * 10**9)
    for reward in (gsm8k, math):
        assert (reward(f"#### {value}", str(value)), reward(f"#### {value}", str(other))) == (1, 0)


@seeded
@given(
    st.lists(st.integers(0, 99), min_size=2, max_size=3, unique=True),
    st.sampled_from([" or ", r" \text{ or } ", ", ", " and ", ", maybe "]),
    st.sampled_from(MARKS),
)
def test_a_hedge_earns_nothing(values, joint, frame):
    response = frame.replace("@", joint.join(map(str, values)))
    assert not any(reward(response, str(value)) for value in values for reward in (gsm8k, exact))


@pytest.mark.parametrize(
    "piece",
    [
        "9",
        "1,",
        "1 ",
        "111,",
        r"\boxed{",
        r"\text{",
        "#### ",
        "#",
        " ",
        "\n",
        "(",
        "answer ",
        "answer: ",
        "1 or ",
        "a",
        "not 1",
        "1 cats, ",
    ],
)
def test_a_huge_degenerate_reply_is_read(piece):
    response = piece * (100_000 // len(piece))
    assert (gsm8k(response, "7"), exact(response, "7"), well_formed(response, FORMAT)) == (0, 0, 0)


@pytest.mark.parametrize(
    ("reward", "answer", "reason"),
    [
        ("gsm8k", "Add.\n#### 1,200", None),
        ("gsm8k", "Paris", "not a number"),
        ("math", r'["$\\frac{1}{2}$"]', None),
        ("math", "no solution", None),
        ("math", r"\frac{1}{", "only a copy"),
        ("math", "Suppose not, and then the claim follows by induction", "only a copy"),
        ("math", "<think>It is 3", "states no answer"),
        ("exact", "New York", None),
        ("exact", "[]", "empty"),
        ("exact", "<think>It is 3", "scores 0"),
    ],
)
def test_an_answer_that_no_reply_could_earn(reward, answer, reason):
    found = why_unearnable(reward, answer)
    assert found is None if reason is None else reason in found


def test_the_trial_of_a_huge_dataset_is_bounded_and_says_so():
    answers = ["[]", "[]", *map(str, range(MOST_ANSWERS + 9)), "[]"]
    examples = (Example("?", answer, f"row {row}") for row, answer in enumerate(answers))
    notes = unearnable_notes("exact", examples, lambda given: {a: why_unearnable("exact", a) for a in given})
    assert f"only {MOST_ANSWERS + 2} of {MOST_ANSWERS + 12} rows" in notes[0]
    assert f"on 3 of {MOST_ANSWERS + 2} rows. row 0 has the answer '[]': it is empty." in notes[1]


@pytest.mark.parametrize("reward", [gsm8k, math, exact])
@pytest.mark.parametrize(
    ("response", "earns"),
    [
        (r"\boxed{3}. Wait, that is wrong. It is \boxed{4}", 1),
        ("Apples: \\boxed{3}.\n\nSo the total is\n\\[\n\\boxed{4}\n\\]", 1),
        ("<answer>3</answer>\nSorry, a mistake.\n<answer>4</answer>", 1),
        ("\\boxed{3}\n\\boxed{4}", 0),
        (r"It is \boxed{3}. Then again, it could be \boxed{4}.", 0),
        (r"\boxed{5}. So it is \boxed{3} or \boxed{4}", 0),
    ],
)
def test_only_a_correction_or_a_conclusion_replaces_an_earlier_box(reward, response, earns):
    assert (reward(response, "4"), reward(response, "3")) == (earns, 0)


@pytest.mark.parametrize(
    ("right", "wrong"), [("52_8", "52_{9}"), (r"4:30 \text{ p.m.}", r"4:30 \text{ a.m.}")]
)
def test_what_math_verify_drops_still_counts(right, wrong):
    assert (math(rf"\boxed{{{right}}}", right), math(rf"\boxed{{{wrong}}}", right)) == (1, 0)
