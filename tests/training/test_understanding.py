"""A built-in reward pays only for a final answer that it has understood as a whole."""

import pytest

from rollout.rewards.built_in import exact, gsm8k, math

STATE_12 = [
    "So she makes $12 every day.",
    "**Answer:** 12 dollars",
    "The final answer is: $12$. I hope it is correct.",
    "The answer is exactly 12.",
    "The answer is approximately 12 miles per hour.",
    "The answer is 12 because 3 * 4 = 12.",
    "The answer is 12, not 15.",
    "The number of pupils who did not pass is 12.",
    "Thus, 12 pupils did not pass.",
    "This means that 12 pupils are absent.",
    "Answer: 10. Wait, the answer is 12.",
    "\\boxed{12}\n- 3 of them are red",
    "That adds up to 12.",
    "It comes to a total of **$12**.",
    "He drives at an average speed of 12 mph.",
    "It will take him 12 hours to finish.",
    "She gives each child 12 sweets.",
    "Tina made $12 more than Marvin.",
    "She needs 12 more apples.",
    "James beat the record by 12 points.",
    "She has $12 left over.",
    "He goes 12 times a week.",
    "There are 12 one-dollar bills in the two boxes.",
    "She has 12 quarters.",
    "The area is 12 meters squared.",
    "Half of 24 = 12",
    "4 boxes * 3 pens/box = <<4*3=12>>12 pens",
    "The total is\n\\[\n12\n\\]",
    "Apples left over: 12 ✅",
    "3 * 4 -> 12",
    "> The answer is 12.",
    r"He needs at least \boxed{12} buses.",
    r"The number who did not come is \boxed{12}.",
    "Then the change is not negative:\n\\[\\boxed{12}\\]",
    r"\boxed{12 \text{ more apples}}",
    "所以她一共有12个苹果。",
]
DO_NOT_STATE_12 = [
    # What leads up to it
    "The answer is more than 12.",
    "It is not 12.",
    "The answer is twice 12.",
    "The answer is negative 12.",
    "The answer is minus 12.",
    "The answer is at most 12.",
    "The answer is up to 12.",
    "The answer is close to 12.",
    "The answer is over 12.",
    "The answer is almost 12.",
    "The answer is half of 12.",
    "The answer is 12 gross.",
    "The answer is 12 K dollars.",
    "The answer is $12 K.",
    "The answer is 12 times larger than that.",
    "The answer is the square root of 12.",
    "The answer is the successor of 12.",
    "The answer is a multiple of 12.",
    "The answer is anything but 12.",
    "The answer is sixty divided by 12.",
    "The answer is twice the sum of 12.",
    "The answer is one more than 12.",
    "The answer is frobnicated 12.",
    "The answer is three times 12.",
    "The answer is less than or equal to 12.",
    "The answer is the number after 12.",
    "La respuesta no es 12.",
    "The answer exceeds 12.",
    "The answer isn't 12.",
    "The answer cannot be 12.",
    "The answer is not equal to 12.",
    "The answer is not: 12",
    "She does not have 12 apples.",
    "She makes twice 12.",
    "It costs over $12.",
    "It might be 12.",
    "Is the total 12?",
    "I don't think the answer is 12.",
    "Twice the answer is 12.",
    "3 * 4 = 12. It is not 12.",
    "3 * 4 = 12. The answer is thirteen.",
    "It is more than\n\\[ 12 \\]",
    r"It is not \boxed{12}.",
    r"It is less than $\boxed{12}$.",
    r"It is $-\boxed{12}$.",
    r"\boxed{\text{not } 12}",
    r"\boxed{\text{at least } 12}",
    "答案不是12。",
    # Signs
    r"\boxed{<12}",
    r"\boxed{>12}",
    r"\boxed{\geq 12}",
    r"\boxed{\neq 12}",
    r"\boxed{12+}",
    r"\boxed{12^+}",
    r"\boxed{/12}",
    "#### ≤ 12",
    "So x > 12",
    "So x >= 12",
    "So x != 12",
    "So it is 12x.",
    "So it is 12k.",
    "So it is 5 + 12.",
    "It is the apples * 12",
    # What follows it
    "12 thousand",
    "The answer is 12 thousand.",
    "The answer is 12 millions.",
    r"\boxed{12 \text{ dozen}}",
    r"$\boxed{12}$ thousand",
    r"\boxed{12} + 1",
    r"\boxed{12\text{k}}",
    "#### 12 lakh",
    "#### 12 squared",
    "#### 12 factorial",
    "#### 12 tenths",
    "#### 12 and a half",
    "#### 12 dollars and fifty cents",
    "#### 12 or more",
    "#### 12 apples at most",
    "#### 12 plus one",
    "#### 12 times 12",
    "#### 12 times the price",
    "#### 12 to the power of two",
    "#### 12 over five",
    "#### 12 degrees below zero",
    "#### 12 in base eight",
    "The answer is 12 less than the total.",
    "The answer is 12. Or more.",
    "The answer is 12, which is wrong.",
    "12 is not the answer.",
    r"\boxed{12} or more",
    "答案是12万。",
    # Guesses
    "10, 11, 12",
    "10 11 12",
    "10; 11; 12",
    "10, 11 and 12",
    "10\n11\n12",
    "- 10\n- 11\n- 12",
    "10? 11? 12",
    "10 cats, 11 cats, 12 cats",
    "It is 10. It is 11. It is 12.",
    "Answer: 10\nAnswer: 11\nAnswer: 12",
    "It is between 10 and 12.",
    "It is 10 to 12.",
    "It is 10-12.",
]


@pytest.mark.parametrize("reward", [gsm8k, math])
def test_ordinary_answers_earn(reward):
    assert [reply for reply in STATE_12 if not reward(reply, "12")] == []


@pytest.mark.parametrize("reward", [gsm8k, math, exact])
def test_a_word_or_sign_that_could_change_the_value_earns_nothing(reward):
    assert [reply for reply in DO_NOT_STATE_12 if reward(reply, "12")] == []


@pytest.mark.parametrize("reward", [gsm8k, math, exact])
@pytest.mark.parametrize(
    ("reply", "answer", "question", "earns"),
    [
        ("12 thousand", "12", "How many people live there?", 0),
        ("12 thousand", "12", "Of a thousand people, how many left?", 0),
        ("12 thousand", "12", "How many live there, in millions?", 0),
        ("12", "12 thousand", "How many people live there?", 0),
        ("12 thousand", "12000", "How many people live there?", 1),
        ("12 thousand", "12", "How many live there, in thousands?", 1),
        ("12 thousand", "12000", "How many live there, in thousands?", 1),
        (r"\boxed{4 \text{ million}}", "4", "Of $32 million, $28 million is spent. What is left?", 1),
        ("#### 7 dozen", "7", "How many dozens of eggs does she eat?", 1),
    ],
)
def test_a_scale_is_left_out_only_where_the_question_counts_in_it(reward, reply, answer, question, earns):
    assert reward(reply, answer, question=question) == earns


@pytest.mark.parametrize("reward", [gsm8k, math, exact])
def test_a_whole_list_earns_no_less_than_a_part(reward):
    right = [
        r"\boxed{4}",
        r"\boxed{4, 7}",
        r"\boxed{9,4,7}",
        r"\boxed{[4, 7, 9]}",
        r"\boxed{7} and \boxed{4}",
    ]
    wrong = [r"\boxed{4, 8}", r"\boxed{4, 7, 9, 10}", r"\boxed{4 \text{ or } 5}", r"\boxed{4} \boxed{5}"]
    assert [reward(reply, ("4", "7", "9")) for reply in right + wrong] == [1] * 5 + [0] * 4


@pytest.mark.parametrize(
    "answer",
    [
        '{"target": ["Riga", "Rīga"]}',
        '{"target": "Riga"}',
        "{'target': array(['Rīga', 'Riga'], dtype=object)}",
    ],
)
def test_any_target_of_a_stored_answer_earns(answer):
    assert [exact(f"<answer>{name}</answer>", answer) for name in ("Riga", "Rome", "target")] == [1, 0, 0]


def vector(*entries):
    return r"\left[\begin{array}{r}" + r" \\ ".join(map(str, entries)) + r"\end{array}\right]"


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("I=9", "9", "I=2"),
        ("I = 2t", "I = t + t", "I = 3t"),
        (r"\gamma^2 + 1", r"1 + \gamma^{2}", r"\gamma^2 + 2"),
        ("R - r", "-r + R", "r - R"),
        ("y' = 2y", "y' - 2y = 0", "y'' = 2y"),
        ("x^2 + c", "x^2 + C", "x^2"),
        ("z^2+9=0", "2z^2 = -18", "z^2+2z+5=0"),
        ("x^2 + y^2 = -1", "x^2 + y^2 + 1 = 0", "x^2 + y^2 = -2"),
        (r"y = \frac{1}{x}", "xy = 1", "xy = 2"),
        ("3^3=27", "27 = 3^3", "3^3=28"),
        ("3^3=27", "3^{3} = 27", "2^2=4"),
        (r"\log 100 = 2", r"\log(100) = 2", r"\log 1000 = 3"),
        ("x = 1 + 2 = 3", "x = 3", "x = 1 + 5 = 3"),
        (r"\frac{1}{3}" + vector(1, 2), r"\frac{2}{6}" + vector(1, 2), r"\frac{1}{4}" + vector(1, 3)),
        ("t" + vector(1, 2), vector("t", "2t"), "t" + vector(1, 3)),
        (r"\sqrt{2}" + vector(1, 2), vector(r"\sqrt{2}", r"\sqrt{8}"), r"\sqrt{3}" + vector(5, 7)),
        ("x = 2, 9", r"x \in \{9, 2\}", r"x \in \{2, 8\}"),
        ("1,2,100", "100, 2, 1", "1, 2100"),
        (r"$2 \pi k$ for any integer $k$", r"2k\pi", r"k\pi"),
        ("183/16 = 11.4375", r"\frac{183}{16} = 11.4375", "183/16 = 11.4376"),
        ("1, 1, 2", "2, 1, 1", "1, 2, 2"),
        ("x < 3", "3 > x", "-x < -3"),
        ("(0,6)", "0<x<6", r"0<x \le 6"),
        ("0<x<6", r"x \in (0, 6)", "(0, 7)"),
        (r"[2, \infty)", "x ≥ 2", "x > 2"),
        (r"(-\infty, 1) \cup (3, \infty)", r"x > 3 \text{ or } x < 1", r"x > 3"),
        (r"8 \text{ cm}^3", r"8 \text{ cubic centimeters}", r"8 \text{ m}^3"),
        (r"8 \text{ cm}^3", "8", r"8 \text{ cm}^2"),
        (r"8\pi \text{ ft}", r"8\pi \text{ feet}", r"8\pi \text{ inches}"),
        (r"5 \text{ m/s}", r"5 \text{ meters per second}", r"5 \text{ km/h}"),
        (r"5 \mu\text{m}", "5", "5 m"),
        ("5 miles north", r"5 \text{ mi}", "5 miles south"),
        ("40 (kg)", "40", "40 (g)"),
        (r"40 (\mathrm{m})", "40", "41"),
        ("45 meters, 30 seconds", "45, 30", "45"),
        ("5000 pens for a cost of $200.", "5000, 200", "5000 pens for a cost of $201."),
        ("The sum of 1 and 1 is 2.", "2", "The sum of 1 and 3 is 2."),
        ("The top is 3 and the bottom is 2.", "The top is 3 and the bottom is 2", "2"),
        ("D", r"\text{(D) } 30", r"\text{(C) } 30"),
        ("D", r"\textbf{D. } 30", r"\text{(D) } 30 \text{ or (E) } 40"),
        ("(E)", r"\text{E) none}", "E + 1"),
    ],
)
def test_formulas_are_confirmed(answer, right, wrong):
    assert (math(rf"\boxed{{{right}}}", answer), math(rf"\boxed{{{wrong}}}", answer)) == (1, 0)


def test_a_choice_may_come_with_its_reason():
    right = ["A since it melts.", "A, because B is wrong.", "(A) ice.", "option A."]
    wrong = ["B since A melts.", "A or B.", "A, B.", "not A.", "A triangle.", "(A) or (B)."]
    assert [math(f"The answer is {said}", "A") for said in right + wrong] == [1] * 4 + [0] * 6
