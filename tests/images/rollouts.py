"""A scripted policy that sees images, and the tokens that transformers makes of its conversation."""

from functools import cache
from pathlib import Path

from stages.chat.loading import load_chat
from stages.chat.template import TemplateOptions
from stages.images.references import content_parts, has_images
from stages.images.spans import each_span, spans_of
from stages.images.store import ImageStore
from tests.images.tiny import their_processor, vlm
from tests.rollout.support import ROOMY, scripted

CODE = Path(__file__).with_name("rollout_code.py")


@cache
def chat_of(family="qwen3_vl"):
    return load_chat(str(vlm(family)), TemplateOptions())


def seeing_policy(folder, *turns, limits=ROOMY):
    """With no `folder`, its run has no images."""
    replies = [f"{turn}<|im_end|>" for turn in (*turns, "Done.")]
    return scripted(chat_of(), replies, limits, images=folder and ImageStore(folder))


def seen(trajectory, folder):
    """The pixels of each image among a trajectory's tokens."""
    spans = each_span(spans_of(trajectory.sequences[-1].ids))
    return [ImageStore(folder).open(span.digest).tobytes() for span in spans]


def their_ids(trajectory, folder, tools=None, **template_args):
    """The ids that transformers gives the finished conversation, without the line break after its last turn."""
    images, processor = [], their_processor(vlm("qwen3_vl"))

    def part(image):
        images.append(ImageStore(folder).open(image.digest))
        return {"type": "image"}

    messages = [*trajectory.prompt, *trajectory.messages]
    messages = [one | {"content": content_parts(one["content"], part)} if has_images(one) else one for one in messages]
    text = processor.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **template_args)
    return processor(text=[text], images=[images], add_special_tokens=False)["input_ids"][0][:-1]
