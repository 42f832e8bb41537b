"""How rows are read from users' files."""

from dataclasses import dataclass

from conf.schema.setting import setting


@dataclass
class DataConfig:
    prompt_key: str | None = setting(None, "The column that holds the prompt. Default: by the file's layout.")
    max_prompt_tokens: int = setting(1024, "The longest prompt, after the chat template.", at_least=1)
    overlong: str = setting("drop", "What happens to a longer one.", choices=("drop", "truncate", "refuse"))
    shuffle: bool = setting(True, "Draw a new order for each pass over the data.")
    limit: int | None = setting(None, "Use only the first rows of the training data.", at_least=1)
    eval_limit: int | None = setting(None, "Use only the first rows of the held-out data.", at_least=1)
