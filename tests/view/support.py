"""Real tiny runs whose scores are known, and ways to read the viewer's pages."""

import json
import re
from html import unescape

HTML = "<img src=x onerror=document.title='hacked'><script>document.title='hacked'</script><think>{{ 7 * 7 }} 日本語"
SECRET = "typed_on_the_command_line"
# Episodes 1 and 3 draw the first four rows, and episodes 2 and 4 the others.
ROWS = ["easy one", "easy two", "easy three", f"easy {SECRET}", "easy five", "mixed six", "hard seven", "hard eight"]
REWARD = """
def score(prompts, completions, **_):
    def solves(prompt, completion):
        return "easy" in prompt or ("mixed" in prompt and sum(map(ord, completion)) % 2 == 0)

    return [float(solves(*pair)) for pair in zip(prompts, completions)]
"""


def saved(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def graded(home):
    """Return the settings of a GRPO run on `ROWS`, which keeps the samples of each episode's first two prompts."""
    (home / "code").mkdir(exist_ok=True)
    (home / "code" / "graded.py").write_text(REWARD)
    data = saved(home / "rows.jsonl", [{"prompt": text, "topic": f"Ärger {n}"} for n, text in enumerate(ROWS)])
    return [
        *("workflow=grpo", "workflow.samples_per_prompt=4", "runtime.num_episode=4"),
        *(f"runtime.data_path={data}", f"runtime.eval_data_path={data}", "data.shuffle=false"),
        *("models.reward.path=null", f"models.reward.function={home}/code/graded.py:score"),
        *("report.samples_per_episode=8", f"network.env.MY_API_KEY={SECRET}"),
    ]


def words(response):
    """Return a page's text, without its tags."""
    return " ".join(unescape(re.sub("<[^>]+>", " ", re.sub("</?mark>", "", response.text))).split())


def links(response, page):
    return [unescape(address) for address in re.findall(rf'href="({page}\?[^"]+)"', response.text)]


def chart(response, title):
    (data,) = re.findall(rf"id=\"chart {re.escape(title)}\" data-chart='([^']+)'", response.text)
    return json.loads(unescape(data))
