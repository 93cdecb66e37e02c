"""Labels as pandas, R, spreadsheets and labeling tools give them."""

import io
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image

from jaxossl.data import ImageFormat, open_source, open_test, user_split
from jaxossl.errors import InputError
from jaxossl.frozen import SieveClassifier


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table(tmp_path, save):
    def write(*labels, header="path,label", name="labels.csv"):
        rows = [f'{save(f"{at}.png", at).name},"{label}"' for at, label in enumerate(labels)]
        (tmp_path / name).write_text("\n".join([header, *rows]), encoding="utf-8")
        return name

    return write


def arrays(*labels):
    return np.zeros((len(labels), 8, 8), np.uint8), list(labels)


def labels_of(x):
    return open_source(x, labeled=True).labels.tolist()


def values(x):
    return open_source(x, labeled=False).load(ImageFormat(4, 1)).images[:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    "mark", ["NA", "#N/A", "-1", "-1.0", "nan", "NaN", "<NA>", "NULL", "n/a", "#NV", "#REF!", r"\N"]
)
def test_a_missing_label_in_a_table_joins_the_pool(table, mark):
    split = user_split(table("cat", mark, "dog"))
    assert (split.classes, split.pool.paths) == (("cat", "dog"), ["1.png"])


@pytest.mark.parametrize("dtype", [object, "string", "category", None])
@pytest.mark.parametrize("mark", [None, np.nan, pd.NA])
def test_a_missing_label_from_pandas_is_missing(mark, dtype):
    series = pd.Series(["cat", mark, "dog"], dtype=dtype, index=[7, 3, 5])
    for form in (series, series.tolist(), series.to_numpy(), series.to_frame()):
        assert labels_of((arrays(1, 2, 3)[0], form)) == ["cat", "", "dog"]


def test_missing_numbers_are_missing():
    for form in (pd.array([3, None, 4], "Int64"), np.ma.array([3, 0, 4], mask=[0, 1, 0])):
        assert labels_of((arrays(1, 2, 3)[0], form)) == ["3", "", "4"]


@pytest.mark.parametrize("names", [["cat", "dog"], [3, 4]])
@pytest.mark.parametrize("mark", [None, np.nan, pd.NA])
def test_the_estimator_reads_every_missing_label_as_minus_one(names, mark):
    x = np.random.default_rng(0).normal(size=(24, 6))
    ours = SieveClassifier().fit(x, y := [*names, mark] * 8)
    expected = SieveClassifier().fit(x, [*names, -1] * 8)
    assert ours.classes_.tolist() == names
    assert ours.score(x, y) == expected.score(x, [*names, -1] * 8)
    np.testing.assert_array_equal(ours.predict_proba(x), expected.predict_proba(x))


def test_classes_that_only_look_missing_stay_classes(table, save):
    for names in (["Na", "none", "Nan"], ["-1", "1"], ["-2", "-1", "0"], ["None", "Mild", ""]):
        assert labels_of(table(*names)) == names
    for name in ("NA", "None", "1"):
        save(f"set/{name}/a.png")
    split = user_split(["set", table("NA", "None", "-1")], test=table("NA", name="test.csv"))
    assert split.labeled.labels.tolist() == ["1", "NA", "None", "NA", "None"]
    assert (len(split.pool), split.test.labels.tolist()) == (1, ["NA"])
    with pytest.raises(InputError, match="'None' may be a class"):
        labels_of(table("None", "Mild"))


@pytest.mark.parametrize("one", ["1.0", "1.00", "1,0", "1e+00", "1.000000000000000000e+00", " 1"])
def test_a_number_is_one_class_however_it_was_written(table, save, one):
    save("set/1/a.png"), save("set/2.0/a.png")
    split = user_split(["set", table(one, "2")], test=arrays(1.0, 2, "2.00"))
    assert split.classes == ("1", "2.0")
    assert split.test.labels.tolist() == ["1", "2.0", "2.0"]
    assert labels_of(table(one, "2.0")) == ["1", "2"]


@pytest.mark.parametrize(
    "pair", [("01", "1"), ("1.1", "1.10"), ("1,5", "1.5"), ("+1", "1"), ("sea lion", "sea_lion")]
)
def test_spellings_that_may_be_one_class_are_both_named(pair):
    for act in (lambda: user_split(arrays(*pair)), lambda: open_test(arrays(pair[0]), pair[1:])):
        with pytest.raises(InputError) as error:
            act()
        assert all(repr(name) in str(error.value) for name in pair)


def test_spellings_that_differ_in_meaning_stay_apart():
    names = ["A", "A-", "A+", "1-2", "12", "1e5", "100000", "007"]
    assert sorted(user_split(arrays(*names)).classes) == sorted(names)


@pytest.mark.parametrize("name", ["no_label", "_unlabeled", "Unlabelled", "-1", "nan"])
def test_a_folder_of_images_without_labels_joins_the_pool(save, name):
    for folder in ("cat", "dog", name):
        save(f"set/{folder}/a.png")
    split = user_split("set")
    assert (split.classes, split.pool.paths) == (("cat", "dog"), [f"set/{name}/a.png"])


def test_the_folders_of_systems_and_file_servers_hold_no_images(save):
    for name in ("@eaDir/a.png", "#recycle", "$RECYCLE.BIN", "@Recycle", "lost+found", "#snapshot"):
        save(f"set/{name}/a.png"), save(f"set/cat/{name}/a.png")
    save("set/cat/a.png"), save("set/#1/a.png"), save("set/recycle/a.png")
    assert labels_of("set") == ["#1", "cat", "recycle"]


@pytest.mark.parametrize(
    "folders",
    [
        "Train Test",
        "training_set testing_set",
        "seg_train seg_test seg_pred",
        "train2017 val2017",
        "TrainImages ValImages",
        "val test",
        "train test extra",
        "fold1 fold2",
        "train/cat train/dog unlabeled",
        "lernen/cat lernen/dog prüfen/cat prüfen/dog",
        "a/0 a/1 b/0 b/1",
    ],
)
def test_splits_are_never_classes(save, folders):
    for folder in folders.split():
        save(f"set/{folder}/a.png")
    with pytest.raises(InputError, match="are splits"):
        labels_of("set")


@pytest.mark.parametrize(
    "folders",
    [
        "train car",
        "valid invalid",
        "fold split",
        "test control",
        "freight_train toy_train test_tube",
        "train/steam train/diesel car/van car/taxi",
        "cat/train cat/test dog/train dog/test",
        "cat/2023 cat/2024 dog/2023 dog/2024",
        "cat/batch1 cat/batch2 dog/batch1 dog/batch2",
    ],
)
def test_classes_are_not_taken_for_splits(save, folders):
    for folder in folders.split():
        save(f"set/{folder}/a.png")
    assert set(labels_of("set")) == {folder.split("/")[0] for folder in folders.split()}


@pytest.mark.parametrize("header", ["filename,class", "file_name,category", "Image,Class Name"])
def test_the_usual_column_names_are_read(table, header):
    assert labels_of(table("cat", "dog", header=header)) == ["cat", "dog"]


def test_of_several_columns_the_plain_one_counts_or_both_are_named(save):
    save("images/a.png")
    frame = pd.DataFrame(
        {"file": "a.png", "image": "images/a.png", "class": ["x"], "category": "y"}
    )
    with pytest.raises(InputError, match="'class' or 'category'"):
        labels_of(frame)
    assert labels_of(frame.assign(label="z")) == ["z"]


def test_bare_names_are_found_in_the_one_subfolder_that_holds_them(save, tmp_path):
    save("train/a.png", 1), save("test/a.png", 2)
    for name in ("train.csv", "labels.csv"):
        (tmp_path / name).write_text("filename,class\na.png,cat")
    assert values("train.csv") == [1]
    with pytest.raises(InputError, match=r"test/a\.png or train/a\.png"):
        values("labels.csv")


def test_a_workbook_is_read_as_its_csv(table, tmp_path):
    frame = pd.read_csv(table(1, "", 10, "#N/A"))
    with pd.ExcelWriter("labels.xlsx") as book:
        pd.DataFrame({"About": ["my labels"]}).to_excel(book, sheet_name="Notes")
        frame.to_excel(book, sheet_name="Labels", startrow=2, na_rep="#N/A")
    assert labels_of("labels.xlsx") == labels_of("labels.csv") == ["1", "", "10", ""]
    with pd.ExcelWriter("labels.xlsx", mode="a") as book:
        frame.to_excel(book, sheet_name="Old")
    (tmp_path / "torn.xlsx").write_text("torn")
    for name, message in {"labels.xlsx": "'Labels', 'Old'", "torn.xlsx": "Cannot read"}.items():
        with pytest.raises(InputError, match=message):
            labels_of(name)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_an_imagefolder_takes_its_labels_from_its_metadata(save, suffix):
    for name in ("a", "more/b", "more/c", "more/unlisted"):
        save(f"set/train/{name}.png")
    frame = pd.DataFrame(
        {"file_name": ["more/b.png", "a.png", "more/c.png"], "label": [0, 1, None]}
    )
    if suffix == "csv":
        frame.to_csv("set/train/metadata.csv", index=False)
    else:
        frame.to_json("set/train/metadata.jsonl", orient="records", lines=True)
    assert labels_of("set/train") == labels_of("set") == ["1", "0", "", ""]
    save("set/test/a.png")
    with pytest.raises(InputError, match="are splits"):
        labels_of("set")


def test_metadata_without_labels_leaves_the_class_folders(save, tmp_path):
    save("set/cat/a.png")
    (tmp_path / "set/metadata.csv").write_text("file_name,text\ncat/a.png,A cat")
    assert labels_of("set") == ["cat"]


def task(image, *answers, **extra):
    def annotation(*choices):
        result = {"type": "choices", "from_name": "animal", "value": {"choices": list(choices)}}
        return {"id": 1, "result": [result]}

    return {
        "data": {"image": image, "label": "a guess"},
        "annotations": [annotation(*answer.split()) | extra for answer in answers],
        "predictions": [annotation("ox")],
    }


def test_label_studios_exports_give_the_label_of_most_annotators(save, tmp_path, caplog):
    for at, name in enumerate(["a é", "b (1)", "c", "d", "e"]):
        save(f"pool/{name}.png", at)
    tasks = [
        task("/data/local-files/?d=pool/a%20%C3%A9.png", "cat", "cat", "dog"),
        task("/data/upload/3/0a1b2c3d-b_1.png", "dog"),
        task("http://localhost:8080/data/local-files/?d=home/me/pool/c.png", "cat", "dog"),
        task("s3://bucket/pool/d.png", "cat", was_cancelled=True),
        task("pool/e.png"),
    ]
    (tmp_path / "export.json").write_text(json.dumps(tasks))
    rows = [
        (0, "cat"),
        (0, "cat"),
        (0, "dog"),
        (1, "dog"),
        (2, "cat"),
        (2, "dog"),
        (3, ""),
        (4, ""),
    ]
    flat = pd.DataFrame(
        {"annotation_id": 1, "annotator": 2, "animal": label, "image": tasks[at]["data"]["image"]}
        for at, label in rows
    )
    flat.to_csv("export.csv", index=False), flat.to_json("min.json", orient="records")
    for name in ("export.json", "export.csv", "min.json"):
        assert (labels_of(name), values(name)) == (["cat", "dog", "", "", ""], [0, 1, 2, 3, 4])
    assert "'cat' or 'dog'" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([task("x/a.png", "cat dog")], "not one class"),
        ([task("/data/upload/1/0a1b2c3d-a.png", "cat")], r"x/a\.png or .*y/a\.png"),
        ([task("/data/local-files/?d=z/a.png", "cat")], "no such file"),
        ([{"data": {"image": "x/a.png"}, "annotations": [3]}], "not as Label Studio writes"),
        ({"images": []}, "not a list of objects"),
    ],
)
def test_a_doubtful_export_is_refused(save, tmp_path, content, message):
    save("x/a.png"), save("y/a.png")
    (tmp_path / "export.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        labels_of("export.json")


def test_images_come_as_pandas_bytes_and_file_objects(save):
    files = [save("a.png", 1), save("b.png", 2)]
    names, contents = ["a.png", "b.png"], [file.read_bytes() for file in files]
    (unwound := io.BytesIO()).write(contents[1])
    pictures = [Image.open(io.BytesIO(content)) for content in contents]
    with files[0].open("rb") as opened:
        for form in (
            pd.Series(names, index=[9, 4]),
            pd.Series(files),
            pd.Series(names, dtype="category"),
            pd.Series(contents),
            pd.Series([np.asarray(picture) for picture in pictures]),
            np.array(names),
            pd.DataFrame({"filename": names, "size": 3}),
            pd.DataFrame({"where": names}),
            pd.DataFrame({"image": [{"bytes": content, "path": None} for content in contents]}),
            tuple(contents),
            tuple(pictures),
            [bytearray(contents[0]), memoryview(contents[1])],
            [opened, unwound],
        ):
            assert values(form) == [1, 2]
            assert labels_of((form, pd.Series(["x", "y"]))) == ["x", "y"]
    assert values([]) == values(pd.Series([])) == [] and values([b"torn", contents[0]]) == [1]
    for closed_or_text in (opened, io.StringIO("a")):
        with pytest.raises(InputError, match="'rb'"):
            values(closed_or_text)


def test_a_frame_of_numbers_holds_embeddings_and_its_label_is_no_feature():
    frame = pd.DataFrame(np.eye(3)).assign(label=[5, 6, None])
    assert labels_of(frame) == ["5", "6", ""]
    np.testing.assert_array_equal(open_source(frame, labeled=False).load(None).images, np.eye(3))
    with pytest.raises(InputError, match="keep only the columns of floats"):
        labels_of(frame.assign(id=[7, 8, 9]))


def test_a_title_is_no_header_and_a_merged_label_counts_for_each_row(save):
    book = openpyxl.Workbook()
    files = [[None, save(f"{at}.png", at).name, "cat"] for at in range(3)]
    for row in ([], ["Images"], [None, "File", "Class"], *files):
        book.active.append(row)
    book.active.merge_cells("C4:C6")
    book.save("labels.xlsx")
    assert (labels_of("labels.xlsx"), values("labels.xlsx")) == (["cat"] * 3, [0, 1, 2])


def test_class_names_beside_text_labels_are_classes():
    np.savez(
        "x.npz", embeddings=np.eye(3), labels=["NA", "None", "nan"], class_names=["NA", "None"]
    )
    assert labels_of("x.npz") == ["NA", "None", ""]


@pytest.mark.parametrize("labels", [["cat", "dog"], [0, 1], pd.Series(["cat", "dog"])])
def test_labels_given_as_the_pool_are_shown_the_right_call(save, labels):
    for images in ([save("a.png"), save("b.png")], np.eye(2), pd.Series(["a.png", "b.png"])):
        with pytest.raises(InputError, match=r"fit\(\(images, labels\), unlabeled\)"):
            user_split(images, labels)


@pytest.mark.parametrize(
    "mark",
    [
        "#WERT!",
        "#BEZUG!",
        "#¡DIV/0!",
        "#¿NOMBRE?",
        "#ЗНАЧ!",
        "Err:502",
        "[]",
        ".",
        "?",
        "-",
        "na",
        "Null",
        "-1.#IND",
        "1.#QNAN",
    ],
)
def test_other_programs_and_peoples_marks_join_the_pool(table, mark):
    assert labels_of(table("cat", mark, "dog")) == ["cat", "", "dog"]


@pytest.mark.parametrize(
    "names", ["+ -", ". -", "a 1 ? ! .", "ka na ta", "Na Fe", "#1 #love! #TAG", "unlabeled_can can"]
)
def test_signs_and_syllables_are_classes_among_their_kind(table, names):
    assert labels_of(table(*names.split())) == names.split()


def test_a_sign_among_characters_is_refused_unless_it_is_a_known_class(table):
    with pytest.raises(InputError, match=r"'\?' may be a character's class"):
        labels_of(table("0", "1", "?"))
    assert open_test(table("0", "1", "?"), ["0", "?"]).labels.tolist() == ["0", "1", "?"]


@pytest.mark.parametrize(
    "name", ["Unlabeled Images", "unlabeled_data", "not_labeled", "no labels", "unannotated"]
)
def test_a_folder_that_says_it_has_no_labels_joins_the_pool(save, name):
    for folder in ("cat", "dog", name):
        save(f"set/{folder}/a.png")
    assert user_split("set").classes == ("cat", "dog")
    assert name in user_split("set", known=["cat", "dog", name]).classes


@pytest.mark.parametrize(
    "pair", [("['a']", "a"), ("1,000", "1000"), ("1.000", "1000"), ("1 000 000", "1000000")]
)
def test_a_listed_or_grouped_spelling_is_named_beside_the_plain_one(pair):
    with pytest.raises(InputError) as error:
        user_split(arrays(*pair))
    assert all(repr(name) in str(error.value) for name in pair)


def test_a_learning_folder_beside_an_exam_is_a_split(save):
    for folder in ("learn/a", "learn/b", "exam"):
        save(f"splits/{folder}/a.png"), save(f"signs/{folder.split('/')[0]}/a.png")
    with pytest.raises(InputError, match="are splits"):
        labels_of("splits")
    assert labels_of("signs") == ["exam", "learn"]


def test_narrow_floats_keep_their_short_names():
    images, labels = arrays(1, 2, 3)[0], np.float32([0.1, 2.7, np.nan])
    forms = labels, list(labels), labels.tolist(), pd.Series(labels), labels.astype(np.float16)
    for form in (*forms, iter(labels)):
        assert labels_of((images, form)) == ["0.1", "2.7", ""]
    assert labels_of(pd.DataFrame(np.eye(3)).assign(label=labels)) == ["0.1", "2.7", ""]
    assert labels_of(arrays(1 / 3, 2**-10)) == [str(1 / 3), str(2**-10)]
    # Older models and runs hold the long names.
    long = tuple(map(str, labels[:2].tolist()))
    assert tuple(open_test((images, labels), long).labels) == long
    assert user_split((images, labels), known=long).classes == long


def test_generators_and_lists_of_vectors_are_read(save, tmp_path):
    save("a.png", 1), save("b.png", 2)
    assert sorted(values(tmp_path.glob("*.png"))) == [1, 2]
    assert values(name for name in ("b.png", "a.png")) == [2, 1]
    vectors = np.float32([[1, 2, 3], [4, 5, 6]])
    for form in (list(vectors), vectors.tolist(), iter(vectors)):
        source = open_source((form, ["x", "y"]), labeled=True)
        np.testing.assert_array_equal(source.load(None).images, vectors)
    with pytest.raises(InputError, match="widths 2, 3"):
        values([vectors[0], vectors[1, :2]])


def test_only_a_missing_image_in_a_list_can_keep_its_row(save):
    names = ["gone.png", save("a.png").name]
    for form in (names, tuple(names), iter(names), pd.Series(names)):
        found = open_source(form, labeled=False, keep_missing=True).load(ImageFormat(4, 1))
        assert (found.kept.tolist(), found.skipped[0][0]) == ([1], "gone.png")
    for form, keep in (("gone.png", True), (["gone.csv"], True), (names, False)):
        with pytest.raises(InputError, match="does not exist"):
            open_source(form, labeled=False, keep_missing=keep)
