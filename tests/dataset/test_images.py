"""Rows with images, pages and videos. The stock processor is the reference for every token and pixel."""

import base64
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers import AutoProcessor

import longspan
from longspan.dataset.load import load_data
from longspan.dataset.visuals import vision
from longspan.dataset.visuals.ahead import ReadAhead
from longspan.dataset.visuals.images import media_of, read_image
from longspan.dataset.visuals.video import read_video
from longspan.models.source import find_model
from longspan.objectives.base import encoder_for, objective_for
from longspan.options.schema import RlhfOptions, SftOptions
from longspan.utils.errors import Failed, Refused
from tests.helpers import chat, with_notices, write_jsonl
from tests.pictures import (
    FAMILIES,
    needs_torchvision,
    noise,
    stock_inputs,
    write_images,
    write_scan,
    write_video,
)

QA = {"question": "Who?", "answer": "Ann."}
RED, WHITE = (255, 0, 0), (255, 255, 255)


@pytest.fixture
def load(vision_folder, tmp_path):
    write_images(tmp_path)

    def load(rows, family="smolvlm", **flags):
        path = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        flags = {"model": vision_folder(family), "dataset": path} | flags
        options = (RlhfOptions if "rlhf_type" in flags else SftOptions)(**flags)
        return with_notices(load_data, objective_for(options), encoder_for(find_model(options), options))[0]

    return load


def names(row):
    return [visual.load.media.name for visual in row.visuals]


def assert_as_stock(row, processor, messages):
    stock = stock_inputs(processor, messages)
    assert row.ids.tolist() == stock["input_ids"][0].tolist()
    images = [part for message in messages for part in message if not isinstance(part, str)]
    token = processor.tokenizer.image_token_id
    assert sum((row.ids[x.tokens] == token).sum() for x in row.visuals) == (row.ids == token).sum()
    for visual, image in zip(row.visuals, images, strict=True):
        alone, own = stock_inputs(processor, [[image]]), visual.load()
        assert (row.ids[visual.tokens] == token).sum() == (alone["input_ids"] == token).sum()
        assert row.ids[visual.tokens[0]] == row.ids[visual.tokens[-1]] == token
        assert "pixel_values" in own and all(torch.equal(own[name], alone[name]) for name in own)
        assert all(np.array_equal(value, alone[name]) for name, value in visual.layout.items())


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_pixels_are_the_stock_processors(load, vision_folder, family):
    record = chat("<image><image>\nWho?", "Ann.", "And in <image> this?", "Bob.") | {
        "images": ["0.png", "1.png", "2.png"]
    }
    messages = [[noise(0), noise(1, 8), "\nWho?"], ["Ann."], ["And in ", noise(2), " this?"], ["Bob."]]
    processor = AutoProcessor.from_pretrained(vision_folder(family))
    for _ in ("tokenised", "from the cache"):
        (row,) = load([record], family).train
        assert_as_stock(row, processor, messages)
        assert processor.decode(row.labels[row.labels >= 0]) == "Ann.<|im_end|>Bob.<|im_end|>"


def test_every_way_to_give_images_makes_the_same_row(load, vision_folder, tmp_path):
    def parts(*images):
        return chat([*images, {"type": "text", "text": "Who?"}], "Ann.")

    contents = [(tmp_path / name).read_bytes() for name in ("0.png", "1.png")]
    urls = [f"data:image/png;base64,{base64.b64encode(content).decode()}" for content in contents]
    records = [
        chat("<image><image>Who?", "Ann.") | {"images": ["0.png", str(tmp_path / "1.png")]},
        chat("Who?", "Ann.") | {"images": urls},
        parts({"type": "image"}, {"type": "image", "index": 1, "text": None}) | {"images": ["0.png", "1.png"]},
        parts({"type": "image", "image": "0.png"}, {"type": "image_url", "image_url": {"url": urls[1]}}),
        chat("Who?", "Ann.") | {"files": ["0.png", "1.png"]},
        QA | {"Image": "0.png; 1.png"},
        QA | {"File name": "0.png, 1.png"},
        {"images": ["0", "1"], "qas": [QA]},
    ]
    table = datasets.Dataset.from_list([QA | {"images": [{"bytes": content, "path": None} for content in contents]}])
    table = table.cast_column("images", datasets.List(datasets.Image()))
    table.to_parquet(tmp_path / "rows.parquet")
    rows = [*load(records).train, *load(tmp_path / "rows.parquet").train]
    assert len(rows) == len(records) + 1 and len({row.keys.tobytes() for row in rows}) == 1
    assert_as_stock(
        rows[-1], AutoProcessor.from_pretrained(vision_folder("smolvlm")), [[noise(0), noise(1, 8), "Who?"], ["Ann."]]
    )
    (sample,) = longspan.data(model=vision_folder("smolvlm"), dataset=table)["samples"]
    assert "[an embedded image: 55 tokens]" in sample["text"] and sample["image_count"] == 2
    assert Image.open(io.BytesIO(base64.b64decode(sample["images"][1]["thumbnail"]))).size == (8, 12)


def test_a_scan_is_refused_as_text_and_read_as_pages_once_for_all_its_questions(load, tmp_path):
    write_scan(tmp_path / "lease.pdf", 1, 2, 3)
    records = [{"file": "lease.pdf", "question": f"Clause {at}?", "answer": "Rent."} for at in range(16)]
    with pytest.raises(Refused, match=r"is a scan.*--read_pdf pages"):
        load(records)
    with pytest.raises(Refused, match="Add a sheet"):
        load(tmp_path / "lease.pdf", read_pdf="pages")
    with pytest.raises(Refused, match=r"is a PDF\. Add --read_pdf pages"):  # or `infer` would read such a file as text
        load([{"images": ["lease.pdf"], "question": "Who?", "answer": "Ann."}])
    with mock.patch.object(vision, "read_image", side_effect=read_image) as decoded:
        for _ in ("tokenised", "from the cache"):
            rows = load(records, read_pdf="pages", max_pixels=4800).train
    assert decoded.call_count == 3
    assert {tuple(names(row)) for row in rows} == {tuple(f"lease.pdf, page {page}" for page in (1, 2, 3))}
    assert len({visual.digest for row in rows for visual in row.visuals}) == 3


def test_several_scans_stand_under_their_names_whichever_key_names_them(load, tmp_path):
    scans = [write_scan(tmp_path / f"{name}.pdf", seed).name for seed, name in enumerate(("lease", "deed"))]
    first, second = (load([QA | {key: scans}], read_pdf="pages").train[0].ids for key in ("files", "images"))
    assert np.array_equal(first, second)


def test_a_page_is_drawn_upright_and_in_colour_within_max_pixels(tmp_path):
    page = Image.new("RGB", (300, 400), "white")
    page.paste("red", (0, 0, 150, 100))
    page.save(tmp_path / "page.pdf")
    for limit in (None, 5000):
        found = read_image(media_of(tmp_path / "page.pdf")[0], limit)
        assert 0.95 < found.width * found.height / (limit or 2_000_000) <= 1 and found.width < found.height
        assert np.allclose([found.getpixel((5, 5)), found.getpixel((found.width - 5, 5))], [RED, WHITE], atol=8)


def test_a_changed_image_is_noticed_by_the_cache_the_fingerprint_and_a_running_step(load, tmp_path):
    before = load(records := [QA | {"image": "0.png"}])
    times = (tmp_path / "0.png").stat()
    noise(9).save(tmp_path / "0.png")
    os.utime(tmp_path / "0.png", ns=(times.st_atime_ns, times.st_mtime_ns))
    after = load(records)
    assert np.array_equal(before.train[0].ids, after.train[0].ids) and before.fingerprint() != after.fingerprint()
    assert load([QA | {"image": "0.png"}], max_pixels=1024).fingerprint() != after.fingerprint()
    with pytest.raises(Failed, match=r"0\.png was changed or deleted"):
        before.train[0].visuals[0].load()


def test_validation_and_prefix_groups_go_by_what_images_show(load, tmp_path):
    records = []
    for document in range(8):
        write_scan(tmp_path / f"{document}.tif", *range(9 * document, 9 * document + 9))
        records += [{"file": f"{document}.tif", "question": x, "answer": "Ann."} for x in ("Who?", "Who else?")]
    data = load(records, split_dataset_ratio=0.25)
    train, held = ({names(row)[0] for row in rows} for rows in (data.train, data.validation))
    assert (len(train), len(held), data.overlap) == (6, 2, None) and np.bincount(data.train.groups).tolist() == [2] * 6
    same, other = ([{"file": name, "question": "Why?", "answer": "No."}] for name in ("0.tif", "7.tif"))
    assert "about 1 document" in load(records[:8], val_dataset=write_jsonl(tmp_path / "v.jsonl", same)).overlap
    assert not load(records[:8], val_dataset=write_jsonl(tmp_path / "v.jsonl", other)).overlap


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cut_removes_whole_images_and_keeps_the_question(load, vision_folder, family):
    processor, record = (
        AutoProcessor.from_pretrained(vision_folder(family)),
        QA | {"images": [f"{x}.png" for x in range(6)]},
    )
    length = len(load([record], family).train[0])
    for side, gone in {"left": 0, "right": 5}.items():
        (row,) = load([record], family, max_length=length - 6, truncation_strategy=side).train
        assert names(row) == [f"{x}.png" for x in range(6) if x != gone]
        if not family.startswith("gemma"):  # whose line breaks between two images are one token
            assert_as_stock(
                row, processor, [[*(noise(x, 16 - 8 * (x % 2)) for x in range(6) if x != gone), "Who?"], ["Ann."]]
            )
    with pytest.raises(Refused, match="removing all its images"):
        load(
            [QA | {"image": "0.png"}],
            family,
            max_length=len(load([QA | {"image": "0.png"}], family).train[0]) - 6,
            truncation_strategy="middle",
        )


def test_packs_pairs_and_mismatched_rows_keep_their_images_in_place(load):
    alone = load(records := [QA | {"image": "0.png"}, QA, QA | {"images": ["1.png", "2.png"]}]).train
    (pack,) = load(records, packing=True, max_length=512).train
    assert [each.keys.tolist() for each in pack.documents()] == [row.keys.tolist() for row in alone]
    pairs = [
        {"prompt": "Who?", "chosen": "Ann.", "rejected": "Nobody.", "images": x}
        for x in (["0.png"], ["1.png", "2.png"])
    ]
    for pair, row in zip(load(pairs, rlhf_type="dpo").train, alone[::2], strict=True):
        chosen, rejected = pair.documents()
        assert np.array_equal(chosen.keys, row.keys) and np.array_equal(rejected.keys[:-9], row.keys[:-6])
    for row in load(pairs, rlhf_type="kto").train:
        assert row.visuals and np.array_equal(
            row.keys[: -row.trained - 1], row.mismatched.keys[: -row.mismatched.trained - 1]
        )


def _saved(path, image, **arguments):
    image.save(path, **arguments)
    return np.asarray(read_image(media_of(path)[0], None))


def test_images_look_as_they_do_in_a_viewer(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn it clockwise
    for name in ("turned.png", "turned.tif"):
        assert np.array_equal(_saved(tmp_path / name, noise(0), exif=exif), np.rot90(noise(0), -1))
    clear = Image.fromarray(np.array([[(0, 0, 0, 0), (255, 0, 0, 255)]], np.uint8))
    for name in ("clear.png", "clear.gif"):
        assert _saved(tmp_path / name, clear).tolist() == [[list(WHITE), list(RED)]]
    deep = Image.fromarray(np.array([[0, 300, 2**15, 2**16 - 1]], np.uint16))
    assert _saved(tmp_path / "deep.png", deep)[0, :, 0].tolist() == [0, 1, 128, 255]
    assert _saved(tmp_path / "fax.tif", Image.new("1", (8, 8)), dpi=(200, 100)).shape == (16, 8, 3)
    assert np.allclose(_saved(tmp_path / "print.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0))), RED, atol=3)


def test_bad_rows_and_files_are_refused_before_training(load, model_folder, tmp_path):
    (tmp_path / "cut.png").write_bytes((tmp_path / "0.png").read_bytes()[:200])
    (tmp_path / "text.png").write_text("Not a picture.")
    noise(0).save(tmp_path / "moving.gif", save_all=True, append_images=[noise(1)])
    Image.new("F", (8, 8)).save(tmp_path / "float.tif")
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "link.png").symlink_to(tmp_path / "0.png")
    files = {"gone.png": "is not in", "cut.png": "damaged or cut short", "text.png": "none of the formats"}
    files |= {"moving.gif": "animation of 2 frames", "float.tif": "32-bit", "huge.png": "limit of 80,000,000"}
    files |= {"../0.png": "leads out of", "http://127.0.0.1:9/0.png": "Nothing is downloaded"}
    cases = [(QA | {"image": name}, {}, said) for name, said in files.items()] + [
        (QA | {"image": "link.png"}, {"media_dir": tmp_path / "inner"}, "leads out of"),
        (chat("<image><image>Who?", "Ann.") | {"images": ["0.png"]}, {}, "2 <image> tags .* 1 image"),
        (chat("<image>Who?", "Ann.") | {"images": ["0.png", "1.png"]}, {}, "1 <image> tag .* 2 images"),
        (chat([{"type": "image"}], "Ann."), {}, "1 <image> tag .* 0 images"),
        (chat([{"type": "image", "image": "0.png", "max_pixels": 9}], "Ann."), {}, "only its file"),
        (chat("Who?", "<image>") | {"images": ["0.png"]}, {}, "a reply"),
        (chat([{"type": "image", "image": "0.png"}, {"type": "text", "text": "<image>"}], "Ann."), {}, "own mark"),
        ({"text": "A cat.", "image": "0.png"}, {}, "no question"),
        (QA | {"image": "0.png"}, {"chat_template": "plain"}, "chat template leaves out"),
        (QA | {"image": "0.png"}, {"model": model_folder}, "cannot read any"),
        (QA | {"image": "0.png"}, {"rlhf_type": "gkd"}, "distillation reads only text"),
        ({"prompt": "Who?", "chosen": "A", "rejected": "B", "image": "0.png"}, {"rlhf_type": "rm"}, "read only text"),
    ]
    for record, flags, said in cases:
        with pytest.raises(Refused, match=said):
            load([record], **flags)
    assert len(load([QA | {"image": name} for name in (*files, "0.png")], strict=False).train) == 1


def test_workers_decode_only_a_few_images_ahead():
    read = {}

    def decode(key):
        read[key] = threading.current_thread()
        return -key

    with ThreadPoolExecutor(1) as pool:
        ahead = ReadAhead(decode, lambda: pool, 3)
        ahead.expect(range(100))
        assert [ahead.get(key) for key in range(10)] == [-key for key in range(10)]
    assert sorted(read) == list(range(13)) and threading.current_thread() not in read.values()


def test_frames_are_spread_over_the_whole_video(tmp_path):
    path = write_video(tmp_path / "clip.mp4")
    for flags, numbers in [({}, [0, 6, 13, 19]), ({"video_fps": 100, "video_max_frames": 3}, [0, 10, 19])]:
        frames, metadata = read_video(path, SftOptions(**flags))
        assert metadata["frames_indices"] == numbers
        assert np.allclose([np.mean(frame) / 10 for frame in frames], numbers, atol=0.4)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ValueError, match="damaged"):
        read_video(path, SftOptions())


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_a_video_that_ends_inside_its_last_frame_is_refused(tmp_path, suffix):
    path = write_video(tmp_path / f"clip.{suffix}")
    assert read_video(path, SftOptions()).metadata["total_num_frames"] == 20
    content = path.read_bytes()
    path.write_bytes(content[: content.rindex(b"\x00\x00\x01\xb6") + 5])  # the start code of an MPEG-4 frame
    with pytest.raises(ValueError, match="cut short"):
        read_video(path, SftOptions())


@needs_torchvision
@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_a_video_gets_the_stock_processors_tokens_and_pixels(load, vision_folder, tmp_path, family):
    processor, path = AutoProcessor.from_pretrained(vision_folder(family)), write_video(tmp_path / "clip.mp4")
    (row,) = load([chat("<video>Who?", "Ann.") | {"videos": ["clip.mp4"]}], family).train
    frames, metadata = transformers.video_utils.load_video(str(path), backend="pyav")
    text = processor.apply_chat_template(
        chat([{"type": "video"}, {"type": "text", "text": "Who?"}], "Ann.")["messages"]
    )
    stock = processor(
        text=text, videos=[frames], video_metadata=[metadata], do_sample_frames=True, fps=2, return_tensors="pt"
    )
    assert row.ids.tolist() == stock["input_ids"][0].tolist()
    assert all(np.array_equal(x, stock[name]) for name, x in row.visuals[0].layout.items())
    if family == "qwen3_vl":  # Qwen2.5-VL's own choice of frames stops short of the last one
        assert torch.equal(row.visuals[0].load()["pixel_values_videos"], stock["pixel_values_videos"])
