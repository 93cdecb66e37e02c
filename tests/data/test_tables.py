import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxossl.data import open_source, read_table, write_table
from jaxossl.errors import InputError


@pytest.mark.parametrize(
    "text",
    [
        "path,label\ncats/a 1.png,chat é\nb.png,\n",
        "\ufeffPath ; LABEL\r\ncats\\a 1.png;chat é\r\n;\r\n\r\nb.png\r\n",
        "label\tnote\tpath\n chat é \tx, y\tcats/a 1.png\n\t\t./b.png",
        'My photos, 2024;;\n;;\nid;path;label\n1;"cats/a 1.png";"chat é"\n2;b.png;\n',
        "sep=;\rpath;label;;\rcats/a 1.png;chat é;;\rb.png;;;\r",
        "path, label\ncats/a 1.png , chat\xa0é\nb.png, \n",
    ],
)
def test_label_tables_as_spreadsheets_save_them(tmp_path, save, text):
    files = [str(save("cats/a 1.png")), str(save("b.png"))]
    (tmp_path / "labels.CSV").write_bytes(text.encode())
    source = open_source(tmp_path / "labels.CSV", labeled=True)
    assert (source.files, source.labels.tolist()) == (files, ["chat é", ""])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png,cat\n", "no header row.*path,label"),
        (b"", "no header row"),
        ("path,label\na.png,é".encode("cp1252"), "CSV UTF-8"),
        (b"path,label\na.png,cat, tabby\n", "Line 2 .* more cells"),
        (b"path,label,Label\na.png,cat,dog\n", "two columns named 'label'"),
        (b'path,label\na.png,"cat\nb.png,dog\n', "unclosed quote"),
    ],
)
def test_a_doubtful_table_is_refused(tmp_path, content, message):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "labels.csv", required=("path", "label"))


def test_text_stays_text_and_numbers_stay_numbers():
    cells = ["=1+1", "@x", "+1", " -a", "-1.5", -1.5, np.float32(0.1), np.True_, False, None, "<b>"]
    stream = io.StringIO()
    write_table(stream, {"row": range(len(cells)), "cell": cells})
    written = [row["cell"] for row in csv.DictReader(io.StringIO(stream.getvalue()))]
    assert "|".join(written) == "'=1+1|'@x|'+1|' -a|-1.5|-1.5|0.1|true|false||<b>"


@given(st.lists(st.tuples(st.text("'=-+@1a ,;\"\t\r\né|"), st.floats(width=32, allow_nan=False))))
def test_a_written_table_reads_back_unchanged(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("table") / "table.csv"
    texts, floats = [text for text, _ in rows], np.array([x for _, x in rows], np.float32)
    write_table(path, {"text": texts, "float": floats})
    table = read_table(path)
    assert table["text"] == texts
    np.testing.assert_array_equal(np.array(table["float"], np.float32), floats)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_table(tmp_path / "table.csv", {"a": [1]})
    with pytest.raises(ValueError, match="shorter"):
        write_table(tmp_path / "table.csv", {"a": [2, 3], "b": [4]})
    assert [file.read_text() for file in tmp_path.iterdir()] == ["a\n1\n"]
