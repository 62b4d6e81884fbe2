"""CSV files as people save them, and the commands that take them."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import tnlib as tn
from tnlib.cli import main
from tnlib.tables import files
from tnlib.tables.columns import Column

PLAIN = "size,town,price\n1234.5,Köln,-3\n,Bern,0.25\n7,Köln,12\n"
SEMICOLONS = "size;town;price\n1.234,5;Köln;-3\nN/A;Bern;0,25\n7;Köln;12\n"


def read(tmp_path, content, **options):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    names = ["size", "town", "price"]
    return (
        files.read_csv(tmp_path / "t.csv", names[-1:])
        .typed(names, (), options.get("decimal"))
        .reset_index(drop=True)
    )


@pytest.mark.parametrize(
    "content",
    [
        SEMICOLONS.encode("cp1252"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace("\n", "\r\n\r\n,,\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", " , ").replace("\n", ",,\n"),
        "price\nSales; 2024, by town\n\n" + PLAIN,
        "sep=;\n" + SEMICOLONS,
        PLAIN.replace("1234.5", '"$1,234.50"').replace("-3", "(3)").replace("0.25", "25%"),
        PLAIN.replace("\n,", "\n?,").replace("-3", "\u22123").replace("price", "Price"),
        PLAIN.replace("\n7", "\nsize,town,price\n# checked\n7"),
    ],
)
def test_every_way_to_save_a_table_gives_the_same(tmp_path, content):
    found = read(tmp_path, content)
    assert found.fillna(0).to_numpy().tolist() == [
        [1234.5, "Köln", -3],
        [0, "Bern", 0.25],
        [7, "Köln", 12],
    ]
    assert np.isnan(found["size"][1])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("size,town,price\n", "no rows"),
        ("size,town,cost\n1,a,2\n", "no column 'price'"),
        (PLAIN + "1,5,Bern,2\n", "line 5 has 4 cells"),
        (PLAIN + "1,Bern\n", "line 5 has 2 cells"),
        (PLAIN + '1,Bern,"2\n3,Bern,4\n', "quotation mark"),
        (PLAIN.replace("town", "size"), "two columns are named 'size'"),
        (SEMICOLONS + "2.5;Bern;1\n", "'2.5' in column 'size' has a decimal point"),
        ("size;town;price\n1.234;a;1\n", "--decimal"),
        (PLAIN.encode("utf-16-le"), "--encoding"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(files.MOST_BYTES + 1)
    with pytest.raises(ValueError, match="the limit is 1 GB"):
        files.read_csv(tmp_path / "big.csv", ["a"])


def test_text_is_read_for_what_it_is():
    def settled(*texts):
        return Column.of(pd.Series(texts * 2, name="c"))

    assert settled("EU", "NA", "").categories == ["EU", "NA"]
    assert settled("None", "Brick", "NA").categories == ["Brick", "None"]
    assert settled("007", "120").kind == "category"
    dates = settled("2024-02-01", "2024-02-13")
    assert (
        dates.encode(pd.Series(["01.02.2024", "13.02.2024"])).tolist()
        == dates.encode(pd.Series(["02/01/2024", "02/13/2024"])).tolist()
    )
    with pytest.raises(ValueError, match="day or the month first"):
        settled("01/02/2024")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {"=size": random.normal(size=300), "town": random.choice(["@a", "b"], 300)}
    )
    table["price"] = 1e3 * (table["=size"] + (table.town == "b"))
    table["grade"] = np.where(table.price > 0, "+high", "low")
    table[:200].to_csv("old.csv", index=False)
    table[200:].iloc[:, ::-1].to_csv("new.csv", sep=";", decimal=",", index=False)

    def run(line, status=0):
        assert main(line.split()) == status
        return "".join(capsys.readouterr())

    return run


def test_a_regression_from_the_file_to_its_predictions(command):
    printed = command("train --data old.csv --target price --ignore grade --epochs 30 -o big")
    assert "number columns: =size\ncategory columns: town" in printed
    assert float(re.search(r"R2 (\S+) on 40 held-out rows", printed)[1]) > 0.9
    assert "training rows" in command("prune big --data old.csv --keep 0.5 -o small")
    assert "not trained on" in command("prune big --data old.csv --max-drop 0.1 -o no", 1)
    command("predict small --data new.csv -o out.csv")
    new, out = pd.read_csv("new.csv", sep=";", decimal=","), pd.read_csv("out.csv")
    assert out.price.to_numpy() == pytest.approx(tn.load("small").predict(new[["=size", "town"]]))
    error = np.sqrt(np.mean((out.price - new.price) ** 2))
    assert re.fullmatch(
        rf"RMSE {error:.4g}, R2 \S+ on 100 rows\n", command("eval small --data new.csv")
    )
    assert "MPSRegressor" in command("info small")


def test_labels_come_back_as_text_and_never_as_formulas(command, tmp_path):
    command("train --data old.csv --target grade --ignore price --epochs 30 -q -o model")
    assert float(re.match(r"accuracy (\S+)%", command("eval model --data new.csv"))[1]) > 90
    command("prune model --data new.csv --max-drop 0.02 -o small")
    command("predict model --data new.csv -o out.csv")
    out = pd.read_csv("out.csv")
    assert list(out) == ["grade (given)", "price", "town", "'=size", "grade", "P(+high)", "P(low)"]
    assert (set(out.grade), set(out.town)) == ({"'+high", "low"}, {"'@a", "b"})
    assert "is the data" in command("predict model --data new.csv -o new.csv --overwrite", 1)
    assert "is the model" in command("predict model --data new.csv -o model --overwrite", 1)
    (tmp_path / "less.csv").write_text("town\nb\n")
    assert "no column '=size'" in command("predict model --data less.csv -o none.csv", 1)
    assert "--target" in command("train --data old.csv -o none.csv", 1)
    assert not (tmp_path / "none.csv").exists()


@pytest.mark.parametrize(
    ("plain", "spelled"),
    [
        (["2024-01-05", "2024-03-14"], ["5 Jan 2024", "March 14, 2024"]),
        (["2024-01-05", "2024-03-14"], ["05-Jan-24", "14-MAR-24"]),
        (["2024-01-05", "2024-03-14"], ["1/5/24", "3/14/24"]),
        (["-1.5", "20"], ["1.5-", "\uff12\uff10"]),
        (["São Paulo"] * 2, ["São\u00a0Paulo", "Sa\u0303o  Paulo"]),
    ],
)
def test_other_spellings_have_the_same_values(plain, spelled):
    column = Column.of(pd.Series(plain))
    assert replace(Column.of(pd.Series(spelled)), day_first=None) == column
    assert column.encode(pd.Series(spelled)).tolist() == column.encode(pd.Series(plain)).tolist()


@pytest.mark.parametrize(
    ("content", "target", "has_header", "first_row"),
    [
        ("5,1;3,5;a\n4,9;3,0;b\n", "3", False, ["5,1", "3,5", "a"]),
        ("5,1,a;b\n4,9,c;d\n", "2", False, ["5", "1", "a;b"]),
        (",size,Spam\n0,12,ham\n1,80,spam\n", "Spam", True, ["0", "12", "ham"]),
    ],
)
def test_the_separator_and_the_header_are_found(tmp_path, content, target, has_header, first_row):
    (tmp_path / "t.csv").write_text(content)
    cells = files.read_csv(tmp_path / "t.csv", [target], has_header).cells
    assert cells.iloc[0].tolist() == first_row


def test_a_column_reads_later_values_as_it_read_the_first():
    flags, dates = Column.of(pd.Series([True, False] * 2)), Column.of(pd.Series(["25/03/2024"]))
    for values in ([1.0, 0.0], ["1", "0.0"], ["TRUE", "false"]):
        assert flags.encode(pd.Series(values)).tolist() == [1, 0]
    assert dates.decode(dates.encode(pd.Series(["03/04/2024"])))[0] == pd.Timestamp("2024-04-03")


@pytest.mark.parametrize(
    ("targets", "last", "options", "status", "message"),
    [
        ("YES NO NA", "", "", 0, "Left out 10 rows"),
        ("1 2 3 4 5 n.d.", "", "", 1, "also 'n.d.'"),
        ("05 12 30", "", "--regression", 0, "RMSE"),
        ("1.5 2.5", "435,60\n", "", 1, "holds totals"),
    ],
)
def test_a_doubtful_target_is_not_misread(
    command, tmp_path, targets, last, options, status, message
):
    rows = [f"{i},{y}\n" for i, y in enumerate((targets.split() * 15)[:30])]
    (tmp_path / "t.csv").write_text("".join(["x,y\n", *rows, last]))
    assert message in command(f"train --data t.csv --target y --epochs 1 -o m {options}", status)


def test_a_model_of_decimal_commas_doubts_a_point(command, tmp_path):
    (tmp_path / "t.csv").write_text("x\ty\n" + "".join(f"1.{i}00\t{i},5\n" for i in range(10)))
    (tmp_path / "u.csv").write_text("x\tz\n1.200\ta\n")
    command("train --data t.csv --target y --epochs 1 -o m")
    assert "--decimal" in command("predict m --data u.csv -o out.csv", 1)
