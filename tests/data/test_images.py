import io
import random

import pytest
from PIL import Image

from tests.helpers import artifact, ingest, picture, run, save_pictures, sql, write_csv, write_experiment
from ton_pipeline.data.examples import image_path
from ton_pipeline.data.images.storage import store_image
from ton_pipeline.data.sources.scenes import _draw_receipt
from ton_pipeline.errors import TonError

HEADER = ("image", "question", "answer")


def stored(project, image, kind="PNG", max_pixels=10**6, **options):
    image.save(data := io.BytesIO(), kind, **options)
    return Image.open(image_path(project, store_image(project, data.getvalue(), max_pixels).stored))


def line_on(mode, background, ink):
    image = Image.new(mode, (8, 8), background)
    image.putpixel((1, 0), ink)
    return image


def palette():
    image = line_on("P", 0, 1)
    image.putpalette([0, 0, 0, 0, 0, 0])
    return image


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (line_on("RGBA", (0, 0, 0, 0), (0, 0, 0, 255)), {}),
        (line_on("LA", (0, 0), (0, 255)), {}),
        (palette(), {"transparency": 0}),
        (line_on("I;16", 65535, 100), {}),
        (line_on("CMYK", (0, 0, 0, 0), (0, 0, 0, 255)), {"kind": "TIFF"}),
    ],
)
def test_black_lines_stay_visible_on_white(project, image, options):
    result = stored(project, image, **options)
    assert (result.mode, result.getpixel((0, 0)), result.getpixel((1, 0))) == ("RGB", (255, 255, 255), (0, 0, 0))


def test_a_rotated_photo_is_stored_upright_without_its_tag(project):
    exif = Image.Exif()
    exif[0x0112] = 6
    result = stored(project, picture(0, (60, 40)), "JPEG", exif=exif)
    assert (result.size, dict(result.getexif())) == ((40, 60), {})


@pytest.mark.parametrize(("top", "grey"), [(1023, 255), (4095, 255), (2047, 127), (16383, 255), (32896, 128)])
def test_a_16_bit_file_is_scaled_by_the_bits_that_it_uses(project, top, grey):
    assert stored(project, line_on("I;16", top, 0)).getextrema()[0] == (0, grey)


def test_deep_images_share_one_scale_which_a_hot_pixel_does_not_set(project):
    levels = {"a": 1000, "b": 4000, "c": 16000}
    for name, level in levels.items():
        Image.new("I;16", (8, 8), level).save(project.root / f"{name}.png")
    line_on("I;16", 4000, 65535).save(project.root / "d.png")
    write_csv(project.root / "t.csv", [HEADER, *((f"{name}.png", name, "x") for name in "abcd")])

    def read(**keys):
        examples = sorted(ingest(project, path="t.csv", **keys)[0], key=lambda each: each.question)
        return [Image.open(each.images[0]).getpixel((0, 0))[0] for each in examples], examples

    greys, examples = read()
    assert greys == [16, 62, 249, 62]
    pixel_range = artifact(project, "dataset").metrics["pixel_range"]
    assert pixel_range == [0, 16383]
    served = store_image(project, project.root / "a.png", 10**6, tuple(pixel_range))
    assert image_path(project, served.stored) == examples[0].images[0]
    greys, rescaled = read(pixel_range=[0, 8000])
    assert greys == [32, 128, 255, 128]
    assert [(each.example_id, each.split) for each in rescaled] == [(each.example_id, each.split) for each in examples]


def test_a_picture_that_every_row_shows_does_not_make_them_seen(project):
    save_pictures(project.root, 3)
    rows = [("0.png", f"{n}.png", "Alike?", "no", split) for n, split in ((1, "train"), (2, "test"))]
    write_csv(project.root / "t.csv", [("image_1", "image_2", "question", "answer", "split"), *rows])
    ingest(project, path="t.csv")
    assert artifact(project, "dataset").metrics["overlap"] == {"test": 0}


def test_heic(project):
    result = stored(project, Image.new("RGB", (64, 32), (200, 30, 30)), "HEIF")
    assert (result.size, result.getpixel((9, 9))) == ((64, 32), pytest.approx((200, 30, 30), abs=4))


def test_a_nearly_black_image_brings_a_warning(project):
    Image.new("RGB", (8, 8), (9, 9, 9)).save(project.root / "night.png")
    write_csv(project.root / "t.csv", [HEADER, ("night.png", "Q?", "a")])
    ingest(project, warnings := [], path="t.csv")
    assert [text.split(",")[0] for text in warnings] == ["1 images are nearly black"]


@pytest.mark.parametrize("fitted", ["train", "validation"])
def test_copies_are_overlap_and_a_receipt_with_another_digit_is_not(project, fitted):
    def receipt(price):
        drawn = _draw_receipt(random.Random(0), {"Tea": 3, "Jam": price, "Rice": 1}, printed=False)
        return Image.open(io.BytesIO(drawn))

    receipt(8).save(project.root / "train.png")
    receipt(8).save(project.root / "again.jpg", quality=60)
    receipt(8).resize((170, 170)).save(project.root / "small.png")
    receipt(9).save(project.root / "other.png")
    held_out = [(name, "Q?", "a", "test") for name in ("again.jpg", "small.png", "other.png")]
    write_csv(project.root / "t.csv", [(*HEADER, "split"), ("train.png", "Q?", "a", fitted), *held_out])
    write_experiment(project, {"model": "a/b", "dataset": {"path": "t.csv"}})
    run(project, stages=["dataset"], events=(events := []))
    overlap = "select source_image from split_overlap join examples using (image_hash) order by 1"
    assert sql(project, overlap) == ([("again.jpg",), ("small.png",)] if fitted == "train" else [])
    seen = "select source_image, matched_by from seen_in_training join examples using (example_id) order by 1"
    assert sql(project, seen) == [("again.jpg", "copy"), ("small.png", "copy")]
    assert any(f"2 examples of `test` are also in `{fitted}`" in event.text for event in events)


def test_a_large_image_is_scaled_down(project):
    assert stored(project, picture(0, (200, 100)), max_pixels=5000).size == (100, 50)


def test_broken_and_extreme_images_become_rejects_and_too_many_fail_the_stage(project):
    save_pictures(project.root, 1)
    picture(0, (200, 200)).save(whole := io.BytesIO(), "JPEG")
    (project.root / "half.jpg").write_bytes(whole.getvalue()[: len(whole.getvalue()) // 2])
    (project.root / "empty.png").touch()
    picture(0, (2100, 10)).save(project.root / "strip.png")
    Image.new("1", (10_000, 9_000)).save(project.root / "huge.png")
    names = ["0.png", "half.jpg", "empty.png", "gone.png", "strip.png", "huge.png"]
    write_csv(project.root / "t.csv", [HEADER, *((name, "Q?", "a") for name in names)])
    with pytest.raises(TonError, match="5 of 6 rows were rejected"):
        ingest(project, source="table", path="t.csv")
    examples, rejects = ingest(project, source="table", path="t.csv", max_rejected=0.9)
    assert len(examples) == 1
    assert [reject["source_row"] for reject in rejects] == [f"t.csv row {number}" for number in range(3, 8)]
    causes = ["cannot be read", "is empty", "there is no image", "narrower than", "over the limit of 80 megapixels"]
    assert all(cause in reject["reason"] for cause, reject in zip(causes, rejects, strict=True))


def test_splits_go_by_pixels_and_new_rows_move_no_old_one(project):
    save_pictures(project.root, 60)
    picture(0).save(project.root / "again.bmp")

    def splits(count):
        names = ["again.bmp", *(f"{n}.png" for n in range(count))]
        write_csv(project.root / "t.csv", [HEADER, *((name, f"Q{q}?", "a") for name in names for q in range(5))])
        return {(each.images, each.split) for each in ingest(project, source="table", path="t.csv")[0]}

    few, many = splits(30), splits(60)
    assert (len(few), len(many)) == (30, 60)
    assert few < many
    assert {split for _, split in few} == {"train", "validation", "test"}


def test_overlap_between_supplied_splits_is_reported(project):
    save_pictures(project.root, 2)
    picture(0).save(project.root / "again.bmp")
    rows = [("0.png", "A?", "a", "train"), ("again.bmp", "B?", "a", "Test"), ("1.png", "B?", "a", "test")]
    write_csv(project.root / "t.csv", [(*HEADER, "split"), *rows])
    write_experiment(project, {"model": "a/b", "dataset": {"source": "table", "path": "t.csv"}})
    run(project, stages=["dataset"], events=(events := []))
    assert sql(project, "select split, n from split_overlap") == [("test", 1)]
    assert sql(project, "select matched_by from seen_in_training") == [("image",)]
    assert any("1 examples of `test` are also in `train`" in event.text for event in events)
