"""Every form of one data set must give the figures that pycocotools gives for the plain form."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qrt import Predictor
from qrt.io.detection import read_detection_data
from tests.optimize.quantizing.networks import detector, ssd
from tests.predict.test_fomo import grid_model

COCO = pytest.importorskip("pycocotools.coco").COCO
COCOeval = pytest.importorskip("pycocotools.cocoeval").COCOeval

MODEL, _ = detector(unit=1)
WIDTH, HEIGHT, COUNT = 128, 96, 8  # letterboxed, a cell of 16 pixels is one of the finest grid
FIGURES = {"map": 0, "map50": 1, "map75": 2, "map_small": 3, "map_medium": 4, "map_large": 5}
FIGURES["recall"] = 8


def pictures(rng):
    """The last has no objects."""
    for number in range(COUNT):
        pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        for at, cell in enumerate(rng.choice(12, 4, replace=False) if number < COUNT - 1 else []):
            y, x = 32 * (cell // 4), 32 * (cell % 4)
            pixels[y : y + 16, x : x + 16, at % 2] = rng.integers(150, 255)
        yield Image.fromarray(pixels)


@pytest.fixture(scope="module")
def scene():
    """Pictures, the model's boxes, and annotations that lie near most of its surer ones."""
    rng, predictor = np.random.default_rng(0), Predictor(MODEL, threshold=0.001, jit=False)
    shown, found, truths = list(pictures(rng)), [], []
    for number, picture in enumerate(shown):
        for box in predictor.predict(picture).boxes:
            left, top, right, bottom = box.pixels
            bbox = [left, top, right - left, bottom - top]
            found.append({"image_id": number, "category_id": box.index + 1, "bbox": bbox})
            if box.score > 0.05 and rng.random() < 0.9:
                x, y, width, height = (bbox + rng.normal(0, 0.8, 4)).tolist()
                about = {"area": width * height, "iscrowd": 0, "id": len(truths) + 1}
                truths.append(found[-1] | {"bbox": [x, y, width, height], **about})
            found[-1]["score"] = box.score
    size = {"width": WIDTH, "height": HEIGHT}
    images = [{"id": n, "file_name": f"{n}.png", **size} for n in range(COUNT)]
    categories = [{"id": 1, "name": "red"}, {"id": 2, "name": "green"}]
    data = {"info": {}, "images": images, "annotations": truths, "categories": categories}
    return shown, found, data


@pytest.fixture
def data(scene, saved):
    saved(MODEL)
    Path("labels.txt").write_text("red\ngreen")
    return copy.deepcopy(scene[2])


@pytest.fixture
def oracle(scene, capsys):
    def score(data):
        truth = COCO()
        truth.dataset = copy.deepcopy(data)
        truth.createIndex()
        scoring = COCOeval(truth, truth.loadRes(copy.deepcopy(scene[1])), "bbox")
        scoring.evaluate(), scoring.accumulate(), scoring.summarize()
        capsys.readouterr()
        return scoring

    return score


@pytest.fixture
def expected(oracle, data):
    figure = oracle(data).stats[0]
    assert 0.3 < figure < 0.9
    return pytest.approx(figure, abs=1e-9)


@pytest.fixture
def write(scene):
    def files(folder, data=None, name="truth.json", change=lambda x: x, **options):
        Path(folder).mkdir(parents=True, exist_ok=True)
        for number, picture in enumerate(scene[0]):
            change(picture).save(f"{folder}/{number}.png", compress_level=1, **options)
        if data:
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(json.dumps(data))

    return files


@pytest.fixture
def scored(qrt):
    def call(path="truth.json", *flags):
        return qrt("eval", "model.tflite", path, "--no-jit", "--json", *flags)

    return call


def figure(finished):
    return finished.json["models"][0]["map"]


def renumber(data, ids, names=("red", "green")):
    for annotation in data["annotations"]:
        annotation["category_id"] = ids[annotation["category_id"] - 1]
    data["categories"] = [{"id": at, "name": name} for at, name in zip(ids, names)]


def write_labels(folder, data, first=0, form=lambda x, y, w, h: (x + w / 2, y + h / 2, w, h)):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for one in data["annotations"]:
        values = form(*np.divide(one["bbox"], [WIDTH, HEIGHT] * 2))
        with open(f"{folder}/{one['image_id']}.txt", "a", newline="\r\n") as file:
            print(one["category_id"] - 1 + first, *values, file=file)


def test_the_figures_are_those_of_pycocotools(qrt, data, write, oracle, saved):
    data["annotations"][0] |= {"iscrowd": 1, "bbox": [0, 0, 75, 75]}
    for one, area in zip(data["annotations"][1:], [2000, 3000, 10_000, 20_000]):
        one["area"] = area
    write(".", data)
    arguments = "eval", "model.tflite", saved(detector(unit=64)[0], "pixels.tflite"), "truth.json"
    found, scoring = qrt(*arguments, "--no-jit", "--json").json, oracle(data)
    assert found["samples"] == COUNT and len(found["models"]) == 2
    for score in found["models"]:
        assert score["objects"] == len(data["annotations"]) - 1
        assert {x: score[x] for x in FIGURES} == pytest.approx(
            {name: scoring.stats[at] for name, at in FIGURES.items()}
        )
        each = scoring.eval["precision"][..., 0, -1].mean(axis=(0, 1))
        assert {x: y["map"] for x, y in score["classes"].items()} == pytest.approx(
            dict(zip(["red", "green"], each))
        )
    lines = qrt(*arguments, "--no-jit").out.splitlines()
    assert lines[1].split()[3] == f"{scoring.stats[0]:.1%}"
    assert lines[-1].split()[::3] == ["green", f"{each[1]:.1%}"]


@pytest.mark.parametrize(
    ("pictures", "name", "given", "prefix"),
    [
        ("d/val2017", "d/annotations/instances_val2017.json", "d", ""),
        ("d/images/default", "d/annotations/instances_default.json", "d", ""),
        ("d/images/val", "d/annotations/val.json", "d/annotations/val.json", ""),
        ("d/valid", "d/valid/_annotations.coco.json", "d", ""),
        ("d/images", "d/result.json", "d/result.json", "C:\\Users\\me\\images\\"),
    ],
    ids=["COCO", "CVAT", "by split", "Roboflow", "another machine's paths"],
)
def test_cocos_layouts(data, expected, write, scored, pictures, name, given, prefix):
    for image in data["images"]:
        image["file_name"] = prefix + image["file_name"]
    write(pictures, data, name)
    if "val" in name:  # with a train split whose pictures have the same names
        other = [x.replace("valid", "train").replace("val", "train") for x in (pictures, name)]
        write(other[0], data, other[1], change=lambda picture: picture.rotate(180))
    assert figure(scored(given)) == expected


def test_pictures_come_in_the_order_that_pycocotools_breaks_ties_in(data, write):
    for ids, names in ([2, 10], ["0.png", "1.png"]), (["2", "10"], ["1.png", "0.png"]):
        images = [{"id": x, "file_name": f"{n}.png"} for n, x in enumerate(ids)]
        one = {"image_id": 2, "category_id": "1", "bbox": [0, 0, 9, 9]}
        write(".", {"images": images, "annotations": [one]})
        assert [x.name for x in read_detection_data(Path("truth.json")).pictures] == names


def test_a_model_that_finds_nothing_scores_0_under_any_numbering(data, write, scored):
    data["annotations"] = [data["annotations"][0] | {"bbox": [20, 20, 100, 70]}]
    data["categories"].pop()
    data["annotations"][0]["category_id"] = 1
    write(".", data)
    assert figure(scored()) == 0


def test_a_data_yaml_may_name_a_neighbours_pictures(data, expected, write, scored):
    write("other/images/val")
    write_labels("other/labels/val", data)
    write("d/images/val")
    Path("other/labels/val/lost.txt").touch()
    Path("d/data.yaml").write_text("val: ../other/images/val\rnames: [red, green]", "utf-16")
    finished = scored("d")
    assert figure(finished) == expected and "left out: lost.txt" in finished.err


def test_a_train_split_is_scored_only_by_name(data, expected, write, scored):
    write("d/train", data, "d/train/_annotations.coco.json")
    assert "no labelled test or validation split" in scored("d").err
    assert figure(scored("d/train")) == expected


def test_roboflows_parent_category_and_ids_from_0(data, expected, write, scored):
    for one in data["annotations"]:
        one["id"] -= 1
    for category in data["categories"]:
        category["supercategory"] = "red"
    data["categories"].insert(0, {"id": 0, "name": "red", "supercategory": "none"})
    write(".", data)
    assert figure(scored()) == expected
    assert figure(scored("truth.json", "--labels=labels.txt")) == expected


@pytest.mark.parametrize(
    ("pictures", "labels", "description", "given"),
    [
        ("d/images", "d/labels", None, "d"),
        ("d", "d", None, "d"),
        ("d/images/val", "d/labels/val", None, "d"),
        ("d/images/val", "d/labels/val", "path: /content/x\nval: images/val\ntest:", "d/data.yaml"),
        ("d/images/val", "d/labels/val", "val: list.txt\ntrain: images/train", "d"),
        ("d/valid/images", "d/valid/labels", "val: ../valid/images", "d"),
        ("d/valid/images", "d/valid/labels", "val: ../valid/images", "d/valid"),
    ],
)
def test_yolos_layouts(data, expected, write, scored, pictures, labels, description, given):
    write(pictures)
    write_labels(labels, data)
    Path("d/notes.json").write_text('{"categories": []}')  # as Label Studio adds
    if description:
        Path("d/data.yaml").write_text(f"{description}\nnames: [red, green]")
        Path("d/list.txt").write_text("".join(f"./images/val/{n}.png\n" for n in range(COUNT)))
    finished = scored(given)
    assert figure(finished) == expected
    assert list(finished.json["models"][0]["classes"]) == (
        ["red", "green"] if description else ["0", "1"]
    )
    assert f"1 of {COUNT} pictures have no label file" in finished.err


@pytest.mark.parametrize(
    ("form", "description"),
    [
        (lambda x, y, w, h: (x, y, x + w, y + h / 2, x + w / 3, y + h), ""),
        (lambda x, y, w, h: (x + w / 2, y + h / 2, w, h, 0.9), ""),
        (lambda x, y, w, h: (x + w / 2, y + h / 2, w, h, x, y), "kpt_shape: [1, 2]"),
        (lambda x, y, w, h: (x + w / 2, y + h / 2, w, h, x, y, 2, 0, 0, 0), ""),
    ],
    ids=["polygon", "score", "keypoint", "keypoints with visibilities"],
)
def test_yolos_other_lines(data, expected, write, scored, form, description):
    write("d/images")
    write_labels("d/labels", data, form=form)
    Path("d/data.yaml").write_text(f"names:\n  0: red\n  1: green\n{description}")
    assert figure(scored("d")) == expected


@pytest.mark.parametrize(
    ("orientation", "frame"),
    [(6, "upright"), (6, "stored size and upright boxes"), *((x, "stored") for x in (5, 6, 7, 8))],
)
def test_photos_that_are_stored_turned(data, expected, write, scored, orientation, frame):
    turn = {5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}[orientation]
    for image in data["images"] if frame != "upright" else ():
        image["width"], image["height"] = HEIGHT, WIDTH
    for one in data["annotations"] if frame == "stored" else ():
        x, y, w, h = one["bbox"]
        left = HEIGHT - y - h if orientation in (7, 8) else y
        one["bbox"] = [left, WIDTH - x - w if orientation in (6, 7) else x, h, w]
    exif = Image.Exif()
    exif[274] = orientation
    write(".", data, change=lambda x: x.transpose(Image.Transpose[turn]), exif=exif)
    assert figure(scored()) == expected


def test_pictures_that_were_resized_or_lost(data, oracle, write, scored):
    write(".", data, change=lambda x: x.resize((WIDTH // 2, HEIGHT // 2), Image.Resampling.NEAREST))
    Path("0.png").unlink()
    Image.new("RGB", (64, 64)).save("1.png")
    finished = scored()
    found = json.loads(finished.out)
    assert finished.status == 1 and [x["input"] for x in found["failed"]] == ["0.png", "1.png"]
    assert "it is 64x64, but was annotated at 128x96" in finished.err
    scoring = oracle(data)
    scoring.params.imgIds = list(range(2, COUNT))
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    assert found["models"][0]["map"] == pytest.approx(scoring.stats[0], abs=0.01)


def test_names_decide_whatever_the_ids(data, expected, write, scored):
    renumber(data, [9, 4], ["Red ", "GREEN"])
    write(".", data)
    assert figure(scored("truth.json", "--labels=labels.txt")) == expected
    assert "it answers 1 for 'GREEN', 0 for 'Red '" in scored().err
    Path("labels.txt").write_text("red\nverde")
    assert "model only: 'verde'" in scored("truth.json", "--labels=labels.txt").err


def test_a_class_that_the_model_lacks_scores_0(data, oracle, write, scored):
    data["categories"].append({"id": 3, "name": "blue"})
    data["annotations"][0]["category_id"] = 3
    write(".", data)
    finished = scored("truth.json", "--labels=labels.txt")
    assert figure(finished) == pytest.approx(oracle(data).stats[0])
    assert "no class for 'blue'" in finished.err
    assert "go from 0 to 1, which does not fit" in scored().err


def test_yolo_classes_from_1_are_refused(data, write, scored):
    write("d/images")
    write_labels("d/labels", data, first=1)
    assert "go from 0 to 1, which does not fit the data's, '1', '2'" in scored("d").err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x["annotations"][2].pop("bbox"), "annotations[2] has no 'bbox'"),
        (lambda x: x["annotations"][2].update(bbox=[1, 2]), "must be [left, top, width, height]"),
        (lambda x: x["annotations"][2].update(image_id=99), "of image 99"),
        (lambda x: x["annotations"][2].update(category_id=7), "has category 7"),
        (lambda x: x["images"][2].update(id=0), "two of its images have the id 0"),
        (lambda x: x.pop("annotations"), "none of its pictures has an object"),
        (lambda x: [one.update(bbox=[0.5] * 4) for one in x["annotations"]], "are fractions"),
        (
            lambda x: [one.update(file_name=f"{one['id']}/0.png") for one in x["images"]],
            "0.png could be 0/0.png or 1/0.png",
        ),
        (lambda x: x["categories"][0].update(id="red"), "must be a whole number"),
        (lambda x: x.pop("images"), "not COCO's JSON"),
        (lambda x: [one.update(file_name="x.png") for one in x["images"]], "such as x.png"),
    ],
)
def test_a_bad_json_says_why(data, scored, change, message):
    change(data)
    Path("0.png").touch()
    Path("truth.json").write_text(json.dumps(data))
    assert message in scored().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 100 100 20 20", "must be fractions"),
        ("0 0.1 0.1 0.3 0.1 0.3 0.3 0.9", "neither a box nor a polygon"),
        ("0 0.5 0.5 0.1 0.1 0.9 17", "Remove any track ids"),
        ("red 0.5 0.5 0.1 0.1", "must have a class number"),
        ("2 0.5 0.5 0.1 0.1", "the names go from 0 to 1"),
    ],
)
def test_a_bad_label_file_says_where(data, scored, line, message):
    Path("d").mkdir()
    for name, text in {"a.png": "", "a.txt": f"\n{line}", "classes.txt": "red\ngreen"}.items():
        Path("d", name).write_text(text)
    error = scored("d").err
    assert "a.txt: line 2" in error and message in error


def test_what_is_no_detector_or_lacks_the_extra(qrt, data, write, scored, monkeypatch):
    write(".", data)
    assert "it is no detector" in qrt("eval", "models/digits_int8.tflite", "truth.json").err
    monkeypatch.setitem(sys.modules, "pycocotools.coco", None)
    assert "pip install pycocotools" in scored().err


def test_objects_settle_the_pixel_scale(qrt, saved):
    model, samples = ssd()
    for folder in "d/images", "d/labels":
        Path(folder).mkdir(parents=True)
    for number, pixels in enumerate(samples[:12]):
        Image.fromarray(np.uint8(255 * pixels)).save(f"d/images/{number}.png")
        y, x = (np.argwhere(pixels[..., 1] > 0.8)[0] + 4) / 32
        Path(f"d/labels/{number}.txt").write_text(f"0 {x} {y} 0.25 0.25")
    arguments = "eval", saved(model), "d", "--no-jit", "--json"
    found = qrt(*arguments)
    assert "from 12 labelled pictures" in found.err
    assert figure(found) == figure(qrt(*arguments, "--pixels=0..1"))
    assert figure(found) > figure(qrt(*arguments, "--pixels=0..255"))


def test_fomo_keeps_its_threshold(qrt, saved):
    Path("d").mkdir()
    pixels = np.zeros((64, 64, 3), np.uint8)
    pixels[8:16, 8:16, 0] = 255
    Image.fromarray(pixels).save("d/a.png")
    Path("d/a.txt").write_text("0 0.1875 0.1875 0.125 0.125")
    finished = qrt("eval", saved(grid_model()), "d", "--no-jit", "--json", "--pixels=0..1")
    assert figure(finished) == pytest.approx(1) and "cells at objects' centres" in finished.err


@pytest.mark.parametrize("given", ["d", "d/data.yaml", "d/train.json"])
def test_quantize_calibrates_on_the_same_data(qrt, data, write, given):
    write("d/images/train", data if given.endswith("json") else None, given)
    write_labels("d/labels/train", data)
    Path("d/images/val").mkdir()
    Path("d/images/val/0.png").write_text("never opened")
    Path("d/data.yaml").write_text("train: images/train\nval: images/val\nnames: [red, green]")
    arguments = "quantize", "model.tflite", given, "--no-jit", "--activations=int8"
    report = qrt(*arguments, "-o", "int8.tflite", "--json").json
    assert report["calibrated_on"] >= 6 and report["skipped"] == []
