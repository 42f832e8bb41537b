"""These functions check that the chat template and its settings suit the data. They run beside the tokenizer."""

from conf.errors import Refusal
from stages.chat import Unrenderable
from stages.chat.template import ANSWER, ASKED, RESERVED
from stages.chat.tokens import Chat
from stages.data.messages import TEMPLATED, Content
from stages.model_files.random_models import RANDOM_PREFIX


def check_template(chat: Chat) -> None:
    chat.notes.clear()
    options, template = chat.options, chat.template
    for name in options.args:
        if name in RESERVED:
            raise Refusal(f"data.template_args.{name} is set by Rota, and cannot be given.")
        if not (template and template.reads(name)):
            lack = "the chat template does not read it" if template else "the model has no chat template"
            raise Refusal(f"data.template_args.{name} would do nothing: {lack}.")
    if options.text:
        try:
            chat.prompt_text(ASKED)
        except Unrenderable as error:
            if "raise_exception" not in options.text or "TemplateSyntaxError" in repr(error.__context__):
                raise Refusal(f"data.chat_template does not render a single question: {error.__context__}") from None


def as_conversation(form: Content) -> Content:
    """Make a text prompt the user's message, as a multi-turn rollout does."""
    if isinstance(form, str) and TEMPLATED.match(form):
        raise Refusal("The prompts are already in a chat template. For the settings under `rollout`, give messages.")
    return [{"role": "user", "content": form}] if isinstance(form, str) else form


def template_notes(chat: Chat, forms: list[Content], path: str, is_main_data: bool) -> list[str]:
    texts = [form for form in forms if isinstance(form, str)]
    has_messages = len(texts) < len(forms)
    if is_main_data and not has_messages and (chat.options.args or chat.options.text):
        setting = "template_args" if chat.options.args else "chat_template"
        raise Refusal(f"data.{setting} would do nothing, since every prompt is plain text. Set data.as_chat=true.")
    notes = sorted(chat.notes)
    is_real = not path.startswith(RANDOM_PREFIX)
    if chat.template and is_real and any(text and not TEMPLATED.match(text) for text in texts):
        notes.append(
            f"'{path}' has a chat template, but prompts that are plain text do not go through it. "
            "For an instruction-tuned model, set data.as_chat=true."
        )
    if has_messages and not chat.template:
        notes.append(f"'{path}' has no chat template, so messages are joined as text. data.chat_template names one.")
    return notes


def refused_form(chat: Chat, forms: list[Content]) -> str | None:
    """Return why a reward model's template cannot take one of the data's prompts."""
    try:
        chat.encode_finished(forms, [ANSWER] * len(forms))
    except Unrenderable as error:
        return str(error)
    return None
