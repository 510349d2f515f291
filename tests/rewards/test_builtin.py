import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import trl.rewards

from suite.config.rewards import RewardSettings
from suite.rewards.builtin import BUILT_IN, accuracy, whole_reply
from tests.support.harness import SAMPLE_DATA

GSM8K = SAMPLE_DATA / "gsm8k" / "test.jsonl"
LATEX = [
    *(r"\frac{5}{9}", r"-\dfrac{7}{12}", r"4\frac{2}{3}", r"\frac{\pi}{5}", r"\frac{x+1}{x-2}"),
    *(r"\sqrt{7}", r"3\sqrt{5}", r"\sqrt[3]{10}", r"\frac{1+\sqrt{13}}{2}", r"2-3i"),
    *(r"(2, 5)", r"(5, 2)", r"\left( 1, -2, \frac{1}{3} \right)", r"\{1, 4, 9\}"),
    *(r"[2, 5]", r"[2, 5)", r"(-\infty, 3]", r"(0, 1) \cup (2, \infty)"),
    *(r"y = 3x - 4", r"x^2 + y^2 = 49", r"a + b - 3 = 0", r"m = 2, n = 11"),
    *(r"18 \text{ cm}", r"35^\circ", r"\$12.50", r"41\%", r"26 \text{ m}^2", r"6.02 \times 10^{23}", r"1{,}250"),
    *(r"\begin{pmatrix} 1 \\ -6 \end{pmatrix}", r"\text{Tuesday}", "D"),
]
FORMS = ("So \\boxed{%s}.", "Answer: %s", "Answer: $%s$", "Thus:\n#### %s")


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("So she sold 72 clips.", "48+24 = <<48+24=72>>72\n#### 72", 1),
        ("72 at first, then 73", "#### 72", 0),
        ("It costs $1,080.00.", "#### 1080", 1),
        ("1080", "#### 1,080", 1),
        ("After 3 steps:\n#### 5 clips\n", 5, 1),
        ("#### 1. Add them\n5+3=8\nThe answer is 8.", 8, 1),
        ("#### 1. Add them\n5+3=8\nThe answer is 8.", 1, 0),
        ("<answer>5 + 3 = 8</answer>", 8, 1),
        ("<answer>5 + 3 = 8</answer>", 5, 0),
        ("<answer>1 or 2 or 3</answer>", 1, 0),
        ("<answer>The total is \\boxed{18\\text{ dollars}}</answer>", 18, 1),
        ("\\boxed{2x+1}", 2, 0),
        ("\\boxed{3^2}", 3, 0),
        ("\\boxed{(1,2)}", 1, 0),
        ("\\boxed{2\\sqrt{3}}", 2, 0),
        ("So \\boxed{\\frac{\\sqrt{3}}{2}}", "\\frac{\\sqrt{3}}{2}", 1),
        ("10", "The sum is 10.", 1),
        ("### Step 2\n#### Result\nShe has 5.", 5, 1),
        ("\\boxed{\\frac{1}{2}} of 8", "0.5", 1),
        ("<answer>-3</answer> 4", "-3", 1),
        ("It is 10-3", "-3", 0),
        ("It is -3", "3", 0),
        ("about .5", "0.50", 1),
        ("<think>7</think>No idea.", "7", 0),
        ("<answer> paris </answer>", "Paris", 1),
        ("", "0", 0),
        ("0", 0, 1),
        ("9" * 5000, "9", 0),
        ("4", None, None),
        # An equation is more than its last right side.
        ("\\boxed{p=2, q=9}", "p=5, q=9", 0),
        ("\\boxed{q=9, p=5}", "p=5, q=9", 1),
        ("\\boxed{x=3 \\text{ or } x=9}", "9", 0),
        ("\\boxed{0}", "2x-y+5=0", 0),
        ("\\boxed{x+y=0}", "2x-y+5=0", 0),
        ("\\boxed{y=2x+5}", "2x-y+5=0", 1),
        ("So it is 5.", "x = 5", 1),
        ("<answer>4 pens + 5 pens = 9 pens</answer>", 9, 1),
        # A number inside a fraction, a root or a power is not the answer.
        ("Answer: $\\frac{2}{7}$", "7", 0),
        ("That leaves $\\frac{2}{7}$ of it.", "7", 0),
        ("That leaves $\\frac{2}{7}$ of it.", "\\frac{2}{7}", 1),
        ("It is $\\sqrt{5}$", "5", 0),
        ("It is $2^{5}$", "5", 0),
        ("It is $2^{5}$", "32", 1),
        ("Answer: $1+x$", "1", 0),
        ("Answer: (3, 4)", "4", 0),
        ("It is \N{MINUS SIGN}12", "12", 0),
        ("It is \N{MINUS SIGN}12", "-12", 1),
        ("\\boxed{-12}", "\N{MINUS SIGN}12", 1),
        ("\\boxed{2\\frac{1}{2}}", "10.5", 0),
        ("\\boxed{2\\frac{1}{2}}", "2.5", 1),
        ("It takes $2\\frac{1}{2}$ hours", "2.5", 1),
        ("<think>Perhaps 3, or else 41", "41", 0),
        ("<think>Perhaps \\boxed{41}", "41", 0),
        ("Answer: $\\frac{3}{11}$", "\\frac{3}{11}", 1),
        ("Answer: $\\left( 1, \\frac{\\pi}{3} \\right)$.", "(1,\\frac{\\pi}{3})", 1),
        ("Answer: $x \\in [1, 4]$", "x \\in [1,4]", 1),
        ("Not A.\n**Final answer:** B", "B", 1),
        ("Answer: B", "D", 0),
        ("Answer: \\(\\text{Mara}\\)", "\\text{Mara}", 1),
        ("Answer: with 3 bags, she has 41 km/h", 41, 1),
        ("Answer: **$1,041.50**", 1041.5, 1),
        ("Answer: 41 (approx.)", 41, 1),
        ("\\boxed{0.00007}", 7e-05, 1),
        ("\\boxed{7 \\times 10^{-9}}", 7e-09, 1),
        ("\\boxed{8 \\times 10^{-9}}", 7e-09, 0),
        ("\\boxed{0.000000008}", "7 \\cdot 10^{-9}", 0),
        ("\\boxed{4.5 \\times 10^{33}}", "4.5e33", 1),
        ("<answer>Mumbai</answer>", ["Bombay", "Mumbai"], 1),
        ("<answer>Pune</answer>", ["Bombay", "Mumbai"], 0),
        ("\\boxed{0.5}", ["\\frac{1}{2}"], 1),
        ("<answer>[1, 2]</answer>", [1, 2], 1),
        ("<answer>Lemon</answer>", "Melon", 0),
        ("<answer>dog</answer>", "god", 0),
        ("\\boxed{2e+1}", "1+2e", 1),
        ("4", [], None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_accuracy(reply, answer, right):
    assert accuracy({}, [reply], answer=[answer]) == accuracy({}, [[{"content": reply}]], Solution=[answer]) == [right]


@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the checkout")
def test_accuracy_reads_every_gsm8k_answer():
    answers = [json.loads(line)["answer"] for line in GSM8K.read_text().splitlines()]
    finals = [int(answer.rpartition("#### ")[2].replace(",", "")) for answer in answers]
    assert set(accuracy({}, [f"The answer is {final}." for final in finals], answer=answers)) == {1}
    assert set(accuracy({}, [f"The answer is {final + 1}." for final in finals], answer=answers)) == {0}
    written = [answer.rpartition("#### ")[2] for answer in answers]
    others = [next(w for w in written[i:] + written if int(w.replace(",", "")) != f) for i, f in enumerate(finals)]
    for form in FORMS:
        assert set(accuracy({}, [form % own for own in written], answer=answers)) == {1}
        assert set(accuracy({}, [form % other for other in others], answer=answers)) == {0}


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("so $\\boxed{\\frac{\\sqrt{2}}{2}}$", "\\frac{1}{\\sqrt{2}}", 1),
        ("\\boxed{\\sqrt{4}}", "2", 1),
        ("\\boxed{3^2}", "9", 1),
        ("\\boxed{\\sqrt{4}}", "4", 0),
        ("\\boxed{1 + x}", "It is \\boxed{x+1}.", 1),
        ("\\boxed{x - 1}", "x+1", 0),
    ],
)
def test_accuracy_does_algebra_with_math_verify(reply, answer, right):
    with ThreadPoolExecutor(1) as thread:  # where the library sets no time limit
        assert thread.submit(accuracy, {}, [reply], answer=[answer]).result() == [right]


def test_the_other_built_in_rewards():
    def rewards(name, **keywords):
        return BUILT_IN[name](RewardSettings(soft_cache_length=4).builtin_options(12), **keywords)

    good = "<think>a\nb</think>\n<answer>c</answer>"
    assert rewards("format", completions=[good, good + "!", good + good, "<answer>c</answer>"]) == [1, 0, 0, 0]
    assert rewards("repetition", completions=["a b c A b c a", "a b c d", "a"]) == pytest.approx([-2 / 5, 0, 0])
    ids = [[0] * length for length in range(1, 15)]
    assert rewards("soft_overlong", completion_ids=ids) == trl.rewards.get_soft_overlong_punishment(12, 4)(ids)
    lengths = [[0] * length for length in (0, 6, 12, 0, 4, 12)]
    found = rewards("cosine", completions=["1"] * 3 + ["2"] * 3, completion_ids=lengths, answer=["1"] * 6)
    assert found == pytest.approx([1, 0.75, 0.5, -0.5, -0.375, 0])


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_latex_answer_matches_itself_and_not_its_neighbours(form):
    def right(replies):
        scores = accuracy({}, [form % reply for reply in replies], answer=LATEX)
        return [answer for answer, score in zip(LATEX, scores, strict=True) if score]

    assert right(LATEX) == LATEX
    assert right(LATEX[1:] + LATEX[:1]) == right(LATEX[-1:] + LATEX[:-1]) == []


@pytest.mark.parametrize(
    "columns",
    [
        {"final_answer": 6, "solution": "Of 12 pears half are left, after 2 days."},
        {"Final Answer": ["$6$"], "answer": None},
        {"reward_model": {"style": "rule", "ground_truth": "6"}},
        {"reward_model": '{"ground_truth": "6"}'},
        {"reward_model": {"ground_truth": {"target": ["six", "6"]}}},
        {"reward_model": {"ground_truth": None}, "solution": "#### 6"},
        {"expected_answer": 6.0},
        {"answer": '["six", "6"]'},
    ],
    ids=str,
)
def test_the_answer_is_found_where_data_sets_keep_it(columns):
    cells = {name: [value] * 2 for name, value in columns.items()}
    assert accuracy({}, ["\\boxed{6}", "\\boxed{2}"], **cells) == [1, 0]


def test_an_answer_that_no_reply_could_match_scores_nothing():
    assert accuracy({}, ["6", "6"], answer=[{"tests": 6}, [{"tests": 6}]]) == [None, None]


def test_reasoning_that_the_template_opened_counts_as_written():
    replies = ["4 or 6</think><answer>6</answer>", "<think>4</think><answer>6</answer>", "4, or rather 6"]
    opened = [whole_reply(reply, opens_reasoning=True) for reply in replies]
    assert BUILT_IN["format"]({}, opened) == accuracy({}, opened, answer=[6] * 3) == [1, 1, 0]
    plain = [whole_reply(reply, opens_reasoning=False) for reply in replies]
    assert BUILT_IN["format"]({}, plain) == [0, 1, 0]
    parsed = whole_reply([{"reasoning_content": "4", "content": "<answer>6</answer>"}], opens_reasoning=True)
    assert BUILT_IN["format"]({}, [parsed]) == [1]
