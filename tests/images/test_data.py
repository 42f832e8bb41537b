"""Images are read in the layouts that users have, and a row whose images cannot be used is refused by its line."""

import base64
import functools
import json
import shutil
import struct
import sys
import threading
import zlib
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image, ImageFile
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import AutoProcessor
from transformers.image_utils import load_image

from conf.errors import Refusal
from conf.from_python import store_rows
from conf.load import load_config
from stages.data.dataset import load_dataset
from stages.images.files import as_data_url, decoded, examined
from stages.images.processing import Processor
from stages.images.references import images_in
from stages.images.spans import each_span
from stages.rollout.encoding import prompt_ids
from tests.images.tiny import file_of, picture, their_inputs, their_processor, user, vlm

ONE, OTHER = picture(1), picture(2, (40, 90))
PNG, OTHER_PNG = file_of(ONE), file_of(OTHER)
URL, BASE64 = as_data_url(PNG), base64.b64encode(PNG).decode()
ASKED = "What is it?"
SLOT, TEXT = {"type": "image"}, {"type": "text", "text": ASKED}


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


def saved(folder, *rows):
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    (folder / "pictures/one.png").write_bytes(PNG)
    (folder / "pictures/other.png").write_bytes(OTHER_PNG)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def load(source, *overrides, family="qwen3_vl", workflow="grpo"):
    config = load_config([f"workflow={workflow}", f"runtime.data_path={source}", *overrides])
    return load_dataset(config, str(vlm(family)))


def ids_of(*parts, family="qwen3_vl"):
    return their_inputs(vlm(family), [user(*parts)])["input_ids"][0].tolist()


def assert_is(data, *parts, row=0):
    """The row has transformers' tokens for `parts`, and their pixels."""
    batch = data.batch([row])
    assert batch["prompt_ids"][0].tolist() == ids_of(*parts)
    found = [data.images.staged.open(span.digest) for span in each_span(batch["image_spans"][0])]
    assert [one.tobytes() for one in found] == [part.tobytes() for part in parts if not isinstance(part, str)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "image": "pictures/one.png"},
        {"prompt": f"<image>{ASKED}", "images": ["./pictures/one.png"]},
        {"Prompt": ASKED, "Image": URL},
        {"prompt": ASKED, "image": BASE64},
        {"prompt": [{"role": "user", "content": ASKED}], "images": [{"path": "pictures/one.png", "bytes": None}]},
        {"prompt": asking(SLOT, TEXT), "image": "pictures/one.png"},
        {"prompt": asking({"type": "image", "image": "pictures/one.png"}, TEXT)},
        {"prompt": asking({"image": "pictures/one.png"}, {"text": ASKED})},
        {"messages": asking({"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}, TEXT)},
        {"messages": asking({"type": "input_image", "image_url": URL}, {"type": "input_text", "text": ASKED})},
        {
            "messages": asking(
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, TEXT
            )
        },
        {"messages": [{"role": "user", "content": ASKED, "images": [BASE64]}]},
        {"conversations": [{"from": "human", "value": f"<image>{ASKED}"}], "image": "pictures/one.png"},
    ],
)
def test_each_layout_gives_the_prompt_of_transformers(row, tmp_path):
    assert_is(load(saved(tmp_path, row)), ONE, ASKED)


def test_rows_may_have_several_images_or_none(tmp_path):
    both = ["pictures/other.png", f"file://{tmp_path}/pictures/one.png"]
    rows = [{"prompt": "Words.", "images": []}, {"prompt": "Is <image> like <image>?", "images": both}]
    data = load(saved(tmp_path, *rows, {"prompt": "<image><image>", "images": both}))
    assert_is(data, "Words.", row=0)
    assert_is(data, "Is ", OTHER, " like ", ONE, "?", row=1)
    assert_is(data, OTHER, ONE, row=2)
    assert data.lengths.image_tokens == ids_of(OTHER, ONE).count(their_processor(vlm("qwen3_vl")).image_token_id)


def test_a_table_names_its_images_in_any_column(tmp_path):
    saved(tmp_path)
    (tmp_path / "a.csv").write_text(
        f'prompt,Photo\n{ASKED},pictures/one.png\nTwo,"[""pictures/one.png"", ""pictures/other.png""]"\n'
    )
    data = load(tmp_path / "a.csv", "data.image_key=photo")
    assert_is(data, ONE, ASKED)
    assert_is(data, ONE, OTHER, "Two", row=1)


def test_bytes_in_parquet_datasets_and_pil_objects_are_read(tmp_path):
    verl = [
        {"prompt": [{"role": "user", "content": f"<image>{ASKED}"}], "images": [{"bytes": PNG, "path": "gone.png"}]}
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(verl), tmp_path / "verl.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [ASKED], "image": [PNG]}), tmp_path / "bare.parquet")
    trl = datasets.Dataset.from_list([{"prompt": asking(SLOT, TEXT), "image": ONE}])
    trl.to_parquet(tmp_path / "trl.parquet")
    trl.save_to_disk(tmp_path / "saved")
    objects = [
        trl,
        verl,
        [{"prompt": ASKED, "image": ONE}],
        [{"prompt": asking({"type": "image", "image": ONE}, TEXT)}],
    ]
    for source in (*tmp_path.iterdir(), *(store_rows("runtime.data_path", rows) for rows in objects)):
        assert_is(load(source), ONE, ASKED)


def test_a_column_named_image_may_hold_something_else(tmp_path):
    data = load(saved(tmp_path, {"prompt": ASKED, "image": "python:3.11"}), 'data.image_key=""')
    assert data.examples([0])[0][:3] == (ASKED, (), {"image": "python:3.11"})


def test_a_mistyped_column_does_not_give_way_to_another(tmp_path):
    file = saved(tmp_path, {"prompt": ASKED, "image": URL, "cropped": "pictures/other.png"})
    assert_is(load(file, "data.image_key=cropped"), OTHER, ASKED)
    with pytest.raises(Refusal, match="has no column 'croped'"):
        load(file, "data.image_key=croped")


def test_text_rows_are_never_left_out_of_the_template_by_their_place(tmp_path):
    file = saved(tmp_path, *[{"prompt": "Words."}] * 200, {"prompt": ASKED, "image": URL})
    with pytest.raises(Refusal, match=r"Set data\.as_chat=true"):
        load(file)
    assert_is(load(file, "data.as_chat=true"), "Words.")


def test_the_processors_template_and_bos_are_followed(tmp_path):
    """As in published models, the tokenizer adds a BOS that the template lacks, and has a template for text alone."""
    folder = shutil.copytree(vlm("llava"), tmp_path / "model")
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": (folder / "chat_template.jinja").read_text()})
    )
    (folder / "chat_template.jinja").unlink()
    stored = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(stored | {"chat_template": "{{ messages[0].content }}"}))
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.save(str(folder / "tokenizer.json"))
    options = {"add_generation_prompt": True, "tokenize": True}
    (wanted,) = AutoProcessor.from_pretrained(folder).apply_chat_template([user(ONE, ASKED)], **options)
    assert wanted[0] == 1
    data = load_dataset(
        load_config([f"runtime.data_path={saved(tmp_path, {'prompt': ASKED, 'image': URL})}"]), str(folder)
    )
    assert data.batch([0])["prompt_ids"][0].tolist() == wanted
    assert data.tokenizer.apply(prompt_ids, data.examples([0])[0].prompt) == wanted


def test_a_column_of_images_under_another_name_is_pointed_out(tmp_path):
    datasets.Dataset.from_list([{"prompt": ASKED, "photo": ONE}]).to_parquet(tmp_path / "a.parquet")
    assert any("set data.image_key=photo" in note for note in load(tmp_path / "a.parquet").notes)
    by_path = load(saved(tmp_path, {"prompt": ASKED, "image_path": "pictures/one.png"}))
    assert any("set data.image_key=image_path" in note for note in by_path.notes)


def test_a_pair_and_a_dialogue_have_their_images_before_each_trained_turn(tmp_path):
    def answered(text):
        return [*asking(SLOT, TEXT), {"role": "assistant", "content": text}]

    pair = load(
        saved(tmp_path, {"chosen": answered("A."), "rejected": answered("B."), "images": [URL]}), workflow="dpo"
    )
    assert pair.batch([0])["prompt_ids"].tolist() == [ids_of(ONE, ASKED)] * 2

    turns = [*answered("A."), *answered("B.")]
    batch = load(saved(tmp_path, {"messages": turns, "images": [URL, "pictures/other.png"]}), workflow="sft").batch([0])
    said = [{"role": "assistant", "content": [{"type": "text", "text": text}]} for text in ("A.", "B.")]
    theirs = their_inputs(vlm("qwen3_vl"), [user(ONE, ASKED), said[0], user(OTHER, ASKED), said[1]], generates=False)
    ids = np.concatenate([batch["prompt_ids"][0], batch["response_ids"][0]])
    assert ids.tolist() == theirs["input_ids"][0, :-1].tolist()  # less the line break after the last turn
    spans = list(each_span(batch["image_spans"][0]))
    assert [span.digest for span in spans] == [examined(PNG).digest, examined(OTHER_PNG).digest]
    assert [at for span in spans for at in range(span.start, span.stop)] == theirs["mm_token_type_ids"][0].nonzero()[
        :, 0
    ].tolist()
    assert batch["loss_mask"].values.sum() == 2 * len("A.$")


def turned(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(OTHER, kind, exif=exif)


@pytest.mark.parametrize(
    "content",
    [
        *map(turned, ("JPEG", "PNG", "WEBP", "TIFF")),
        file_of(OTHER.quantize(8)),
        file_of(OTHER.convert("CMYK"), "JPEG"),
        file_of(OTHER.convert("L"), "JPEG", progressive=True),
        file_of(OTHER, "MPO", save_all=True, append_images=[ONE]),
        file_of(OTHER, "GIF"),
        file_of(OTHER, "BMP"),
    ],
    ids=range(10),
)
def test_an_image_is_decoded_as_transformers_does(content):
    wanted = load_image(base64.b64encode(content).decode())
    assert (decoded(content).size, decoded(content).tobytes()) == (wanted.size, wanted.tobytes())
    assert examined(content)[1:] == wanted.size


def test_a_transparent_or_16_bit_image_keeps_what_it_shows():
    drawing = Image.new("RGBA", (2, 1))  # black ink on nothing
    drawing.putpixel((0, 0), (0, 0, 0, 255))
    assert np.array(decoded(file_of(drawing))).tolist() == [[[0] * 3, [255] * 3]]
    deep = Image.fromarray(np.array([[0, 0x8000, 0xFFFF]], np.uint16))
    assert np.array(decoded(file_of(deep)))[0, :, 0].tolist() == [0, 128, 255]


def header_of(width, height):
    """A PNG that claims this size."""
    fields = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + fields + struct.pack(">I", zlib.crc32(fields)) + PNG[33:]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "pictures/none.png"}, "none.png' cannot be read: No such file"),
        ({"image": "pictures"}, "is not a file"),
        ({"image": "rows.jsonl"}, "is damaged, or in none of the formats"),
        ({"image": as_data_url(PNG[:-40])}, "is damaged"),
        ({"image": as_data_url(file_of(OTHER, "JPEG")[:-200])}, "is damaged"),
        ({"image": "data:image/png;base64,abcde"}, "base64 cannot be decoded"),
        ({"image": as_data_url(file_of(ONE, "GIF", save_all=True, append_images=[picture(5)]))}, "several frames"),
        ({"image": as_data_url(file_of(picture(0, (1, 900))))}, "refused by the model's processor"),
        ({"image": "https://example.invalid/a.png?token=secret"}, r"a.png' is an address, .* data.fetch_images=true"),
        ({"image": "s3://bucket/a.png"}, "an address that Rota cannot read"),
        ({"image": 7}, "where an image should be"),
        ({"images": [{"image": URL, "max_pixels": 9}]}, "has 'max_pixels'"),
        ({"image": URL, "images": [URL]}, "both 'image' and 'images'"),
        ({"images": [URL] * 257}, "more than 256 images"),
        ({"prompt": "<image><image>", "image": URL}, r"2 place\(s\) for an image, .* and 1 image"),
        ({"prompt": "<image>", "images": [URL, URL]}, r"1 place\(s\) for an image, .* and 2 image"),
        ({"prompt": "<image>?", "images": []}, "a place for an image, .* and no image"),
        ({"prompt": asking(SLOT, TEXT)}, "a place for an image, .* and no image"),
        ({"prompt": "<|im_start|>user\n<image>", "image": URL}, "already in a chat template"),
        (
            {"prompt": [{"role": "assistant", "content": "<image>"}, *asking(TEXT)], "image": URL},
            "turn of the assistant",
        ),
        ({"prompt": examined(OTHER_PNG).text}, "by which a run names one of its images"),
        ({"prompt": None, "image": URL}, "no prompt in 'prompt'"),
        ({"prompt": " ", "image": URL}, "for an image alone, write <image> there"),
        ({"videos": ["a.mp4"]}, "only on text and images"),
        ({"prompt": asking({"type": "input_audio"}, TEXT)}, "only on text and images"),
    ],
)
def test_a_bad_row_is_refused_with_its_file_and_line(row, message, tmp_path):
    file = saved(tmp_path, {"prompt": ASKED, "image": URL}, {"prompt": ASKED} | row)
    with pytest.raises(Refusal, match=rf"rows.jsonl, line 2: .*{message}"):
        load(file)
    assert len(load(file, "data.bad_rows=skip")) == 1


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_an_image_with_too_many_pixels_is_refused_without_being_decoded(side, tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(Refusal, match=r"line 1: its image in 'image' has more than 134,217,728 pixels"):
        load(saved(tmp_path, {"prompt": ASKED, "image": as_data_url(header_of(side, side))}))


def test_a_marker_with_no_column_of_images_is_text_only_for_a_text_model_or_if_the_user_says_so(tmp_path):
    file = saved(tmp_path, {"prompt": "What does <image> do?", "img_path": "pictures/one.png"})
    with pytest.raises(Refusal, match=r"line 1: it has a place for an image.*data\.image_key"):
        load(file)
    assert "image_spans" not in load(file, 'data.image_key=""').batch([0])
    assert len(load_dataset(load_config([f"runtime.data_path={file}"]), "random:llama")) == 1


def test_a_prompt_template_may_place_the_image(tmp_path):
    file = saved(tmp_path, {"prompt": ASKED, "image": URL})
    assert_is(load(file, "data.prompt_template='Look: <image> {prompt}'"), "Look: ", ONE, f" {ASKED}")
    assert_is(load(file, "data.prompt_template='Say: {prompt}'"), ONE, f"Say: {ASKED}")
    assert_is(load(file, "data.prompt_template='{prompt} {row.image}'"), f"{ASKED} ", ONE)


def test_a_placeholder_that_a_prompt_spells_takes_no_features(tmp_path):
    batch = load(saved(tmp_path, {"prompt": "The <|image_pad|> is text. <image>", "image": URL})).batch([0])
    (span,), places = (
        each_span(batch["image_spans"][0]),
        np.flatnonzero(batch["prompt_ids"][0] == their_processor(vlm("qwen3_vl")).image_token_id),
    )
    assert list(range(span.start, span.stop)) == places[1:].tolist()


def test_a_row_is_never_cut_inside_an_image(tmp_path):
    file = saved(tmp_path, {"prompt": "Some words first. <image>And then the question?", "image": URL})
    limit = len(ids_of(ONE, "the question?"))
    assert_is(load(file, f"data.max_prompt_tokens={limit}", "data.overlong=truncate"), ONE, "the question?")
    with pytest.raises(Refusal, match="no text of it is left"):
        load(file, f"data.max_prompt_tokens={len(ids_of(ONE)) - 1}", "data.overlong=truncate")


def test_an_address_is_fetched_only_if_that_is_allowed(tmp_path):
    asked = []

    class Pictures(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Pictures, directory=tmp_path / "pictures")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        file = saved(tmp_path, {"prompt": ASKED, "image": f"{address}/one.png"})
        with pytest.raises(Refusal, match="fetch_images"):
            load(file)
        assert not asked
        assert_is(load(file, "data.fetch_images=true"), ONE, ASKED)
        with pytest.raises(Refusal, match="HTTP 404"):
            load(saved(tmp_path, {"prompt": ASKED, "image": f"{address}/none.png"}), "data.fetch_images=true")
        server.shutdown()


def test_the_fingerprint_follows_an_images_content_and_not_its_place(tmp_path):
    by_path = saved(tmp_path / "a", {"prompt": ASKED, "image": "pictures/one.png"})
    before = load(by_path, f"runtime.output_dir={tmp_path}")
    assert before.fingerprint == load(saved(tmp_path / "b", {"prompt": ASKED, "image": URL})).fingerprint
    (tmp_path / "a/pictures/one.png").write_bytes(file_of(picture(7)))
    assert load(by_path).fingerprint != before.fingerprint
    with pytest.raises(OSError, match=r"one\.png' has changed since"):
        before.batch([0])


def test_a_run_stores_an_image_once_and_a_batch_holds_only_its_hash(tmp_path):
    data = load(
        saved(tmp_path, *[{"prompt": f"{at}?", "image": URL} for at in range(3)]), f"runtime.output_dir={tmp_path}"
    )
    batch = data.batch(range(3), repeats=4)
    (file,) = (tmp_path / "images").iterdir()
    assert file.read_bytes() == PNG
    assert {image.digest for image in images_in([batch["prompt"], batch["row"]])} == {file.name}
    assert BASE64[:24] not in json.dumps([batch["prompt"], batch["row"]])


@pytest.mark.parametrize(
    ("family", "args"),
    [
        ("idefics3", {}),
        ("idefics3", {"size": {"longest_edge": 48}}),
        ("qwen3_vl", {"size": {"shortest_edge": 512, "longest_edge": 3000}}),
        ("idefics3", {"do_resize": False}),
        ("qwen2_5_vl", {"min_pixels": 256, "max_pixels": 2000}),
        ("qwen3_vl", {}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
    ],
)
def test_an_images_tokens_follow_from_its_size(family, args):
    """Sizes with equally many tiles share one answer, which must be the processor's for each of them."""
    folder, theirs = vlm(family), their_processor(vlm(family))
    processor = Processor(folder, json.loads((folder / "config.json").read_text()), args, family)
    for width, height in np.random.default_rng(0).integers(8, 200, (40, 2)).tolist():
        wanted = theirs(
            text=[theirs.image_token], images=[[picture(0, (width, height))]], add_special_tokens=False, **args
        )
        assert processor.expansion(width, height) == theirs.tokenizer.decode(wanted["input_ids"][0])


def test_a_missing_pillow_is_named_with_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.ImageOps", None)
    with pytest.raises(Refusal, match=r"pip install 'rota-rlhf\[images\]'"):
        load(saved(tmp_path, {"prompt": ASKED, "image": URL}))
