"""The built-in rewards on the replies of reasoning models, and functions that Rota's call would misread."""

import pytest

from conf.errors import Refusal
from conf.schema import ModelConfig
from stages.rewards.functions import load_reward

math, well_formed = (load_reward(ModelConfig(function=name)) for name in ("math", "format"))


@pytest.mark.parametrize(
    ("response", "opened", "reward"),
    [
        (r"<think>Maybe \boxed{17}, no.</think> So \boxed{18}.", "", 1),
        ("<think>9 times 2</think><answer>18</answer>", "", 1),
        ("<answer>It is 18 eggs.</answer> That took 3 steps.", "", 1),
        (r"<think>I get \boxed{18}, which is off.</think> The result is 20.", "", 0),
        (r"<think>It could be \boxed{18}, but let me check the", "", 0),
        (r"It could be \boxed{18}, but let me check the", "<think>", 0),
        (r"Perhaps \boxed{17}.</think>\boxed{18}", "<think>", 1),
        (r"<think>\boxed{18}</think>", "", 0),
        (r"[THINK]\boxed{17}[/THINK]18", "", 1),
        (r"<|channel|>analysis<|message|>\boxed{18}<|channel|>final<|message|>17", "", 0),
        (r"First \boxed{17}. No, wait: \boxed{18}", "", 1),
        (r"First \boxed{18}. No, wait: \boxed{17}", "", 0),
    ],
)
def test_math_judges_the_final_answer(response, opened, reward):
    assert math("", response, {"answer": "18"}, open_reasoning=opened) == reward


WORKING = "A square with a side of 3 has an area of $9$, and its diagonal follows from that. " * 4


@pytest.mark.parametrize(
    "form",
    [
        *("Answer: X", "**Answer:** X", "**Final Answer**: $X$.", "ANSWER: **X**", "Answer:\n\\[\nX\n\\]"),
        *("Answer: X square units", "Answer: X, which took 7 steps.", "Answer: X\nI checked it 7 times."),
        *("Answer: 7\nNo, wait.\nAnswer: X", "\\boxed{7} was a slip.\nAnswer: X", "Answer: The diagonal is X."),
        *("\\fbox{X}, checked 7 times.", "\\fbox{$X$}", "Answer: \\boxed{X}", "\\boxed{X}\nAnswer: see above"),
        *("\\boxed{X}\n\\boxed{X}", "\\boxed{X}, put in \\boxed{} as asked.", "The final answer is \\boxed{X}."),
        *("So the answer is X. That took 7 steps.", "So the diagonal is X.", "<answer>X</answer>", "#### X"),
        "Here is my answer:\n\nFirst take 7 sides.\nSo it is \\boxed{X}.",
    ],
)
def test_math_takes_all_of_the_final_answer(form):
    def score(given, reference):
        return math("", WORKING + "\n" + form.replace("X", given), {"answer": reference})

    assert [score(r"3\sqrt{2}", reference) for reference in (r"\sqrt{18}", "3", "2", "7", "9")] == [1, 0, 0, 0, 0]
    assert [score("1,250", reference) for reference in ("1250", "250")] == [1, 0]


@pytest.mark.parametrize(
    "response",
    [
        *("Answer: 17 or 18", "Answer: 17, 18", "Answer: 17\nAnswer: 18", "Answer: 17 eggs, or maybe 18 eggs"),
        *(r"\boxed{17} or \boxed{18}", r"$\boxed{17}$, $\boxed{18}$", r"\boxed{17} \boxed{18}", r"\boxed{17, 18}"),
        *(r"\boxed{17}, or perhaps 18", r"It is 17 or \boxed{18}", r"\boxed{17 \text{ or } 18}", "It is 17 or 18."),
        *("<answer>17</answer><answer>18</answer>", "<answer>17 or 18</answer>", "The answer is either 17 or 18."),
        *("Answer: 17 to 18", "Answer: 17\n\nOr maybe the answer is 18.", "The answer is not 18."),
        *("#### 17 or 18", r"\boxed{17}. No: \boxed{18"),
    ],
)
def test_math_pays_for_neither_side_of_a_hedge(response):
    assert [math("", response, {"answer": reference}) for reference in ("17", "18")] == [0, 0]


@pytest.mark.parametrize(
    ("response", "reference"),
    [
        (r"$x = \boxed{2}$ and $x = \boxed{-3}$", "-3, 2"),
        (r"One root is \boxed{2}. After some more work, we find the other one to be \boxed{-3}.", "2, -3"),
        ("Answer: 2 or -3", "2, -3"),
        (r"\boxed{\frac{1}{2}} or 0.5", "1/2"),
        (r"\boxed{4} cats, or 16 legs in all, were there. So the answer is \boxed{4}.", "4"),
        ("Answer: (3, 4)", "(3,4)"),
        ("Answer: x^2 + 2x", "x(x+2)"),
        ("Answer: B", "B"),
        ("Answer: 2√3 cm^2", r"2\sqrt{3}"),
        ("Answer: 90°", "90"),
        ("Answer: 50%", "50"),
        ("Answer: 2 hens lay 9 eggs each. So there are 18 in all.", "18"),
        ("It takes 2 or 3 days, so the total is 18.", "18"),
        (r"\boxed{17} was wrong; the answer is 18.", "18"),
        ("Answer: Evelyn", r"\text{Evelyn}"),
        ("Answer: $18", r"Add them up, 9 and 9, to get \fbox{18} in 2 steps."),
    ],
)
def test_math_reads_answers_of_several_parts_and_of_words(response, reference):
    assert math("", response, {"answer": reference}) == 1


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (r"\$18.90", "18.9", "18"),
        (r"2\sqrt{3} \text{ square units}", r"2\sqrt{3}", "2"),
        (r"864 \mbox{ inches}^2", "864", "2"),
        (r"10,\!080", "10080", "10"),
        (r"\$32,\!348", "32348", "348"),
        (r"90^\circ", "90", "9"),
        (r"\text{Evelyn}", r"\text{Evelyn}", r"\text{Carla}"),
        (r"\text{(C)}", r"\text{(C)}", r"\text{(B)}"),
        (r"\left( 3, \frac{\pi}{2} \right)", r"(3, \frac{\pi}{2})", "3"),
        (r"3 + 2 \sqrt{2} \text{ or } 5", r"5, 3+2\sqrt{2}", "5"),
        (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", "2"),
        (r"\frac{270}7\text{ degrees}", r"\frac{270}{7}", "270"),
        (r"$\frac{1}{2}$", "0.5", "2"),
        ("$18", "18", "17"),
        ("18 apples", "18", "17"),
        (r"<think>\boxed{17}?</think> It is \boxed{18}.", "18", "17"),
    ],
)
def test_math_reads_references_as_data_sets_write_them(reference, right, wrong):
    assert [math("", rf"It is \boxed{{{given}}}", {"answer": reference}) for given in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    ("response", "opened", "reward"),
    [
        ("Add them.</think> It is 4.", "<think>", 1),
        ("Add them.</think> It is 4.", "", 0),
        ("Add them, and", "<think>", 0),
        ("<think>Add them.</think> It is 4.", "", 1),
        ("[THINK]Add them.[/THINK]4", "", 1),
    ],
)
def test_format_knows_where_the_prompt_has_opened_the_reasoning(response, opened, reward):
    assert well_formed("", response, {}, open_reasoning=opened) == reward


@pytest.mark.parametrize(
    ("parameters", "misread"),
    [
        ("completion, test_cases, continuous=False", "completion"),
        ("args, sample, more=None", "args"),
        ("response, prompt, row", "response"),
        ("prompt, response, ground_truth", "ground_truth"),
    ],
)
def test_a_function_is_never_called_with_the_wrong_values(tmp_path, parameters, misread):
    (tmp_path / "rewards.py").write_text(f"def other({parameters}): return 0\ndef own(p, text, *args): return 1")
    with pytest.raises(Refusal, match=f"parameter '{misread}'"):
        load_reward(ModelConfig(function=f"{tmp_path}/rewards.py:other"))
    assert load_reward(ModelConfig(function=f"{tmp_path}/rewards.py:own"))("", "", {}) == 1


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [
        ("#### 18\nThis holds since 9*2 = 18 in 1 day.", "18", "1"),
        ("Answer: He has 18 eggs after 3 days.", "18", "3"),
        ("Final Answer: He has 18 eggs after 3 days.", "18", "3"),
        (r"\boxed{18}. If he had 3 more, the answer is 21.", "18", "21"),
        ("The answer is 5 km/h.", "5", "1"),
        (r"\boxed{5 million}", "5000000", "5"),
        (r"\boxed{2.5 \text{ million}}", "2.5 million", "2.5"),
        ("The answer is 5 million.", "5,000,000", "5"),
        ("The answer is negative 5.", "-5", "5"),
        ("It is 18, not 20.", "18", "20"),
        ("The answer isn't 18.", None, "18"),
        ("The answer is greater than 18.", None, "18"),
    ],
)
def test_math_heeds_the_words_around_a_result(response, right, wrong):
    assert math("", response, {"answer": wrong}) == 0
    assert right is None or math("", response, {"answer": right}) == 1
