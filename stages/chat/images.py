"""`ImageTokens` turns the references in a text into the model's own tokens for those images."""

import secrets
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby, islice

from stages.chat import Message, Unrenderable
from stages.images.files import BadImage
from stages.images.processing import Processor
from stages.images.references import OPENING, REFERENCE, ImageRef, images_in, split_at_images
from stages.images.spans import ImageSpan, SpanStart


class ImageTokens:
    """`load` gives the model's processor, or raises `Unrenderable`. It is called only once there is an image."""

    def __init__(self, load: Callable[[], Processor], template: str | None) -> None:
        self._load = load
        self.template = template  # the processor's, where it has its own. The tokenizer's may know only text

    @cached_property
    def processor(self) -> Processor:
        return self._load()

    def rendered(self, render: Callable[[Sequence[Message]], str], messages: Sequence[Message]) -> str:
        """Return `render(messages)`, with each image's reference where the chat template puts that image."""
        images = [image for message in messages for image in images_in(message["content"])]
        if not images:
            return render(messages)
        token, stand_in = self.processor.template_token, f"RotaImageToken{secrets.token_hex(8)}"
        spared = [message | {"content": message["content"].replace(token, stand_in)} for message in messages]
        first, *rests = render(spared).split(token)
        if len(rests) != len(images):
            raise Unrenderable(
                f"the model's chat template writes {token!r} {len(rests)} time(s) for its {len(images)} image(s) "
                "(data.chat_template names another)"
            )
        text = first + "".join(image.text + rest for image, rest in zip(images, rests, strict=True))
        return text.replace(stand_in, token)

    def expanded(self, text: str) -> str:
        """Return the text that the model's processor would tokenize."""
        return REFERENCE.sub(lambda match: self._expansion(ImageRef.of(match)), text) if OPENING in text else text

    def count(self, image: ImageRef) -> int:
        """Return the placeholder tokens of an image."""
        return self._expansion(image).count(self.processor.placeholder)

    def marked(self, text: str, ids: list[int]) -> list[int]:
        """Return the `ids` of `expanded(text)`, with a `SpanStart` as the first of each span."""
        if OPENING not in text or not REFERENCE.search(text):
            return ids
        processor, ids = self.processor, list(ids)
        places = (at for at, token in enumerate(ids) if token == processor.placeholder_id)
        for piece in split_at_images(text):
            if isinstance(piece, str):  # it may spell the placeholder, which is then an ordinary token
                list(islice(places, piece.count(processor.placeholder)))
                continue
            total = self.count(piece)
            own = list(islice(places, total))
            if len(own) < total:
                raise Unrenderable(f"the model's tokenizer does not keep {processor.placeholder!r} as one token")
            for _, run in groupby(enumerate(own), key=lambda entry: entry[1] - entry[0]):
                (offset, start), *others = run
                first = ids[start] = SpanStart(processor.placeholder_id)
                first.span = ImageSpan.of(piece.digest, 1 + len(others), offset, total)
        return ids

    def _expansion(self, image: ImageRef) -> str:
        try:
            return self.processor.expansion(image.width, image.height)
        except BadImage as error:
            raise Unrenderable(f"its image of {image.width} by {image.height} pixels {error}") from None
