"""The viewer and the report show a run's images, and only those."""

import io
import json
import re
import shutil
import sys

import numpy as np
import pytest
from PIL import Image
from starlette.testclient import TestClient

from flows.report import thumbnails
from flows.report.history import History
from flows.report.page import render_report
from flows.report.sample_rows import by_prompt
from flows.store.directory import RunDirectory
from flows.store.samples import LONGEST_VALUE, read_samples, sample_file, shortened_row
from flows.ui.markup import as_table
from flows.view.app import viewer
from stages.images.references import ImageRef, images_in
from tests.images.test_workflows import settings
from tests.images.tiny import file_of, picture, vlm
from tests.support.in_process import run_config
from tests.view.conftest import no_deadline  # noqa: F401
from tests.view.support import links, words

SAMPLE = "/sample?run=run&phase=train&episode=2&row=0"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    return run_config(settings(folder, "grpo", vlm("qwen3_vl"), f"runtime.eval_data_path={folder}/data/rows.jsonl"))


@pytest.fixture
def run(finished, tmp_path):
    return RunDirectory(shutil.copytree(finished.path, tmp_path / "run"))


@pytest.fixture
def client(run):
    return TestClient(viewer(run.path.parent))


def hashes(response):
    return re.findall(r'<img src="image\?run=run&amp;hash=(\w+)', response.text)


def first_image(run):
    return next(images_in(read_samples(run.path, "train", 2)[0]["prompt"]))


def test_each_page_shows_the_prompts_image_and_no_reference(client, run):
    image = first_image(run)
    sample = client.get(SAMPLE)
    assert hashes(sample) == [image.digest] * 2  # in the conversation and in the row
    prompts, (of_the_prompt,) = client.get("/prompts?run=run"), links(sample, "prompt")
    assert "8 prompt(s)" in words(prompts)
    assert sorted(hashes(prompts)) == run.image_digests()
    assert hashes(client.get(of_the_prompt)) == [image.digest]
    found = client.get(f"/samples?run=run&text={image.digest}")
    assert hashes(found) == [image.digest] * 2
    assert not hashes(client.get(f"/samples?run=run&text={image.digest[:12]}"))
    assert not any("&lt;image:" in page.text for page in (sample, prompts, found))


def test_an_image_is_served_encoded_anew_and_only_by_its_hash(client, run):
    large = picture(1, (1600, 800))
    digest = run.images.add(file_of(large, "JPEG", comment=b"<script>")).digest
    reply = client.get(f"/image?run=run&hash={digest}&size=small")
    assert (reply.headers["content-type"], reply.headers["x-content-type-options"]) == ("image/jpeg", "nosniff")
    assert b"<script>" not in reply.content
    shown = np.asarray(Image.open(io.BytesIO(reply.content)), float)
    assert np.abs(shown - np.asarray(large.resize((160, 80)))).mean() < 5
    for query in ("run=run&hash=../run.json&size=small", f"run=..&hash={digest}&size=small", f"run=run&hash={digest}"):
        assert client.get(f"/image?{query}").status_code == 404


@pytest.mark.parametrize("fault", ["missing", "damaged", "no Pillow"])
def test_an_image_that_cannot_be_read_is_a_word(fault, client, run, monkeypatch):
    file = run.images.folder / first_image(run).digest
    if fault == "missing":
        file.unlink()
    elif fault == "damaged":
        file.write_bytes(file.read_bytes()[:50])
    else:
        monkeypatch.setitem(sys.modules, "PIL.Image", None)
    assert client.get(f"/image?run=run&hash={file.name}&size=small").status_code == 404
    assert 'alt="[image]"' in client.get(SAMPLE).text
    assert f'title="images/{file.name}">[image not shown]' in render_report(History(run))


def test_a_rollout_shows_a_tools_image_and_none_that_the_policy_has_spelt(client, run):
    shown, spelt = (run.images.add(file_of(picture(seed))) for seed in (20, 21))
    sample = read_samples(run.path, "train", 2)[0] | {"response": spelt.text, "extras": {"judge": {"a": spelt.text}}}
    sample["rollout_messages"] = [
        {"role": "assistant", "content": spelt.text, "tool_calls": [{"name": "zoom", "arguments": spelt.text}]},
        {"role": "tool", "name": spelt.text, "content": f"Here: {shown.text}"},
    ]
    pads = "<|image_pad|>" * 900
    sample["transcript"] = [{"trained": False, "text": f"{pads}What?"}, {"trained": True, "text": spelt.text}]
    sample_file(run.path, "train", 2).write_text(json.dumps(sample) + "\n")
    page, report = client.get(SAMPLE), render_report(History(run, verify=False))
    assert set(hashes(page)) == {first_image(run).digest, shown.digest}
    assert f"image-{shown.digest}" in report
    assert f"image-{spelt.digest}" not in report
    assert all("&lt;|image_pad|&gt;[x900]What?" in text for text in (page.text, report))
    assert "[image]What is it?" in as_table(by_prompt([sample], 100))


def test_the_report_holds_each_image_once_up_to_its_bound(run, monkeypatch):
    report = (run.path / "report.html").read_text()
    assert report.count("data:image/jpeg") == 8 < report.count('class="image ')
    assert "&lt;image:" not in report
    monkeypatch.setattr(thumbnails.Embedded, "most", 3)
    report = render_report(History(run))
    assert report.count("data:image/jpeg") == 3
    assert "only its first 3 images" in report


def test_the_card_says_that_the_model_takes_images(finished):
    card = (finished.export / "README.md").read_text()
    assert "pipeline_tag: image-text-to-text" in card
    assert "vision tower and projector were frozen" in card


def test_a_stored_row_has_its_references_whole():
    references = [ImageRef(f"{number:032x}", 64, 48).text for number in range(100)]
    long = "a" * (LONGEST_VALUE - 5) + references[0]
    assert shortened_row({"images": references, "text": f"{long} and more"}) == {
        "images": references,
        "text": f"{long} [...]",
    }
