"""This module finds the code in a response, after its reasoning."""

import re
from textwrap import dedent

from stages.chat.reasoning import split_reasoning

PYTHON = ("python", "python3", "py", "py3")
# Models often open a block at the end of a sentence, which Markdown does not allow.
OPENING = re.compile(r"(?:^[ \t]*|(?<=[^`\n]))(?P<fence>`{3,})(?P<language>[\w+#-]*)[^`\n]{0,80}\n", re.M)


def last_code_block(text: str) -> str | None:
    """Return the last whole block that is marked as Python, or else the last with no mark, which is often output."""
    answer, position = split_reasoning(text.replace("\r\n", "\n"))[1], 0
    last: dict[str, str] = {}  # by language
    while opening := OPENING.search(answer, position):
        closing = re.compile(rf"(?<!`){opening['fence']}`*[ \t]*$", re.M).search(answer, opening.end())
        if not closing:
            break
        code, language = answer[opening.end() : closing.start()], opening["language"].lower()
        is_in_a_list = opening[0][0] in " \t"
        last["python" if language in PYTHON else language] = dedent(code) if is_in_a_list else code
        position = closing.end()
    return last.get("python", last.get(""))
