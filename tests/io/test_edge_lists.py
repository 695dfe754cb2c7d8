"""Edge lists, FROSTT tensors and tables of names."""

import bz2
import gzip
import random
import re
import tracemalloc

import pytest
import torch

import sparsum as ss
from sparsum._text import lines as _text
from sparsum._text import numbers as _table
from sparsum.io import _edge_list


@pytest.fixture
def write(tmp_path):
    def write(content, name="a.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(params=["one block", "many blocks"])
def blocks(request, monkeypatch):
    if request.param == "many blocks":
        monkeypatch.setattr(_text, "BLOCK", 8)
        monkeypatch.setattr("sparsum.io._layout._SAMPLE_ROWS", 6)


def entries(A):
    A = A.tocoo()
    return dict(zip(map(tuple, A.indices().T.tolist()), A.values().tolist(), strict=True))


def named_entries(A, labels):
    assert A.shape == tuple(map(len, labels))
    return {tuple(names[i] for names, i in zip(labels, index, strict=True)): v for index, v in entries(A).items()}


WEIGHTED = {
    "spaces": "0 1 1.5\n4 2 -2\n",
    "aligned": "  0 \t 1   1.5 \n  4\t\t2  -2 ",
    "commas": "0,1,1.5\n4,2,-2\n",
    "commas and spaces": "0, 1, 1.5\n4 , 2, -2\n",
    "header": "source,target,weight\n0,1,1.5\n4,2,-2\n",
    "unusual header": "a b c\n0 1 1.5\n4 2 -2\n",
    "header in another order": "Weight,Target,Source\n1.5,1,0\n-2,2,4\n",
    "title": "My graph, 2024\n\nfrom,to,w\n0,1,1.5\n4,2,-2\n",
    "title as wide as the table": "A small graph\nsrc dst w\n0 1 1.5\n4 2 -2\n",
    "title and no header": "Flights\n0\t1\t1.5\n4\t2\t-2\n",
    "spreadsheet": "\ufeffTitle;;;\r\n;;;\r\nFrom;To;Weight;\r\n0;1;1,5;\r\n;;;\r\n4;2;-2;\r\n",
    "decimal commas": "0 1 1,5\r4 2 -2\r",
    "quotes": '"0","1","1,5"\n"4","2","-2"\n',
    "spellings": "0.0 +1 .15D+01\n4e0 2 -2.\n",
    "comments": "# Nodes: 4\n% more\n0 1 1.5 # one\n\n# two\n4 2 -2\n",
    "unix times": "0,1,1.5,881250949\n4,2,-2,891717742\n",
    "dates": "0,1,2020-01-02 10:00,1.5\n4,2,2020-01-03 11:00,-2\n",
    "named extras": 'userId,movieId,note,rating,timestamp\n0,1,"C#, 5%\nmore",1.5,7\n4,2,,-2,8\n',
    "pandas": ",source,target,weight\n0,0,1,1.5\n1,4,2,-2\n",
    "R": '"","a","b","x"\n"1",0,1,1.5\n"2",4,2,-2\n',
    "edge numbers": "edge_id,node1,node2,w\n0,0,1,1.5\n1,4,2,-2\n",
    "columns first": "col,row,data\n1,0,1.5\n2,4,-2\n",
    "header in a comment": "# src,dst,year,weight\n0,1,1999,1.5\n4,2,2001,-2\n",
    "marks in notes": "src,dst,note,weight\n0,1,room #4,1.5\n4,2,up 5 % today,-2 # one, two\n",
    "a year in the header": "from,to,2019\n0,1,1.5\n4,2,-2\n",
    "a mark in the header": "from,to,# of trips\n0,1,1.5\n4,2,-2\n",
    "duplicates": "0 1 1\n4 2 -2\n0 1 0.5\n",
}


@pytest.mark.parametrize("text", WEIGHTED.values(), ids=WEIGHTED)
def test_edge_lists_as_people_save_them(write, text):
    A = ss.io.load(write(text))
    assert (A.shape, A.dtype, A.format) == ((5, 5), torch.float64, "csr")
    assert entries(A) == {(0, 1): 1.5, (4, 2): -2}


@pytest.mark.parametrize(
    ("name", "text", "shape", "dtype", "expected"),
    [
        ("a.txt", "# From\tTo\r\n3\t1\r\n", (4, 4), torch.float64, {(3, 1): 1}),
        ("a.csv", "from,to,timestamp\n3,1,77\n", (4, 4), torch.float64, {(3, 1): 1}),
        ("a.TSV", f"0\t1\t{2**63 - 1}\n", (2, 2), torch.int64, {(0, 1): 2**63 - 1}),
        ("a.txt", "0 1 2\n" * 9 + "1 0 2.0\n", (2, 2), torch.float64, {(0, 1): 18, (1, 0): 2}),
        ("a.txt", "0 1\n" * 9 + f"{2**31} 0\n", (2**31 + 1,) * 2, torch.float64, {(0, 1): 9, (2**31, 0): 1}),
        ("a.csv", "# shape: 5 7\n4,6,3\n", (5, 7), torch.int64, {(4, 6): 3}),
        ("a.csv", "# shape: 5 7\n", (5, 7), torch.float64, {}),
        ("a.csv", "# shape: 2 3 4\n1,2,0,3\n", (2, 3, 4), torch.int64, {(1, 2, 0): 3}),
        ("a.tns", "1 2 3 4\n2 1 1 5\n", (2, 2, 3), torch.int64, {(0, 1, 2): 4, (1, 0, 0): 5}),
        ("a.tns", "1 1 1 1e308\n" * 2, (1, 1, 1), torch.float64, {(0, 0, 0): float("inf")}),
        ("a.tns", "3 0.5\n", (3,), torch.float64, {(2,): 0.5}),
        ("a.tns", "i;j;k;x\n1;2;3;0,5\n", (1, 2, 3), torch.float64, {(0, 1, 2): 0.5}),
        ("a.tns", "# shape: 4 4 4\n1 2 3\n", (4, 4, 4), torch.float64, {(0, 1, 2): 1}),
        ("a.tns", "# shape: 4 0 4\n", (4, 0, 4), torch.float64, {}),
        ("a.tns", f"# shape: 2 {2**60}\n1 {2**60} 1.5\n", (2, 2**60), torch.float64, {(0, 2**60 - 1): 1.5}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_shapes_and_dtypes(write, blocks, name, text, shape, dtype, expected):
    A = ss.io.load(write(text, name))
    assert (A.shape, A.dtype, entries(A)) == (shape, dtype, expected)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("a.txt", (5, 7)), ("a.csv.gz", (7, 5)), ("a.tsv", (1, 9)), ("a.tns", (9,)), ("a.tns", (3, 4, 2, 5))],
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_saved_files_load_exactly(tmp_path, name, shape, dtype):
    generator = torch.Generator().manual_seed(0)
    dense = (torch.randn(shape, generator=generator, dtype=torch.float64) * 1e18).to(dtype)
    dense[torch.rand(shape, generator=generator) < 0.5] = 0
    ss.io.save(tmp_path / name, ss.asarray(dense))
    torch.testing.assert_close(ss.io.load(tmp_path / name).to_dense(), dense, rtol=0, atol=0)


@pytest.mark.parametrize("block", range(1, 40, 3))
def test_a_quoted_field_may_span_blocks(write, monkeypatch, block):
    monkeypatch.setattr(_text, "BLOCK", block)
    path = write("src,dst,note,weight\n" + "1,0,x,1\n" * 101 + '0,1,"one\n5,6,x,7\ntwo",2\n# aside\n' * 5)
    assert entries(ss.io.load(path)) == {(1, 0): 101, (0, 1): 10}


def test_the_sign_of_zero_is_kept(write):
    assert ss.io.load(write("0,1,-0.0\n1,0,0.0\n")).values().signbit().tolist() == [True, False]


@pytest.mark.parametrize(("suffix", "pack"), [(".gz", gzip.compress), (".bz2", bz2.compress)])
def test_compressed(write, suffix, pack):
    assert entries(ss.io.load(write(pack(b"0,1,2\n"), "a.csv" + suffix))) == {(0, 1): 2}
    assert named_entries(*ss.io.load_labelled(write(pack(b"a,b,2\n"), "a.csv" + suffix))) == {("a", "b"): 2}


@pytest.mark.parametrize(
    ("name", "text", "line", "cause"),
    [
        ("a.csv", "", 1, "no entries"),
        ("a.csv", "alice,bob\nbob,carol\n", 2, "load_labelled"),
        ("a.csv", "alice,bob\n", 1, "load_labelled"),
        ("a.csv", "alice,bob,3\n1,2,3\n", 1, "load_labelled"),
        ("a.csv", "1,2,x\n1,2,3\n", 1, "'x' is not a number"),
        ("a.csv", "l,2\n1,2\n", 1, "'l' is not an integer"),
        ("a.csv", "1;2;3\n1,2,3\n4,5,6\n", 1, "expected 3 fields"),
        ("a.txt", "1 2\n1 2 3\n4 5 6\n", 1, "expected 3 fields"),
        ("a.txt", "1 2 3\n" * 9 + "4 5", 10, "expected 3 fields, found 2"),
        ("a.txt", "1 2\n" * 9 + "4 5 6", 10, "expected 2 fields, found 3"),
        ("a.txt", "1 2 3\n" * 9 + "4 5 1e", 10, "'1e' is not a number"),
        ("a.csv", "1,2,3\n" * 9 + "4,,5,6\n", 10, "expected 3 fields, found 4"),
        ("a.csv", "1,2,3\n" * 9 + "4,5,\n", 10, "missing"),
        ("a.csv", "1,2,3\n4,5,50%\n", 2, "'50%' is not a number"),
        ("a.csv", "1;2;1,250\n", 1, "decimals or thousands"),
        ("a.csv", "1;2;0,5\n1;3;1.250\n", 2, "decimals or thousands"),
        ("a.csv", "1;2;3\n1.000;3;1\n", 2, "decimals or thousands"),
        ("a.csv", "1,2,0,5\n", 1, "column 2 or 3"),
        ("a.csv", "from,to,cost,length\n1,2,3,4\n", 2, "'cost' or 'length'"),
        ("a.txt", '"from" "to"\n"1" 5 6\n"2" 6 7\n', 1, "name every column"),
        ("a.csv", "from,to,time\n1,2,35\n", 2, "'time' may be the value"),
        ("a.csv", "1,2\n#N/A,3\n", 2, "'#N/A' is not an integer"),
        ("a.tsv", "#DIV/0!\t3\n1\t2\n", 1, "'#DIV/0!' is not an integer"),
        ("a.csv", "id,a,b\n0,5,6\n", 2, "may number the rows"),
        ("a.csv", "from,to,weight\n5,6\n", 1, "header has 3 fields"),
        ("a.txt", "1\n2\n", 1, "expected two ids"),
        ("a.txt", "1 2\n\n3 -1\n", 3, "index -1 is below 0"),
        ("a.txt", "1 2.5\n", 1, "not an integer"),
        ("a.txt", f"1 2 {2**63}\n", 1, "does not fit in int64"),
        ("a.txt", f"1 {2**40}\n", 1, "load_labelled renumbers"),
        ("a.txt", "# shape: 2 3\n1 2\n2 1\n", 3, "index 2 is outside 0..1"),
        ("a.txt", "# shape: 2 -3\n", 1, "negative"),
        ("a.txt", "%%MatrixMarket matrix coordinate real general\n2 2 1\n1 1 1\n", 1, ".mtx"),
        ("a.txt", "1 2\n\0\1", 2, "binary"),
        ("a.tns", "1 1 1 1\n1 0 1 1\n", 2, "index 0 is below 1"),
        ("a.tns", "# shape: 2 2\n1 1 1 1\n", 2, "expected 3 fields, found 4"),
        ("a.tns", "1 " * 70, 1, "limit of 64"),
    ],
)
def test_bad_input(write, blocks, name, text, line, cause):
    with pytest.raises(ValueError, match=rf"{name}, line {line}: .*{re.escape(cause)}"):
        ss.io.load(write(text, name))


@pytest.mark.parametrize("row", ["{},{},7", "{};{};0,5", "{}, {}, 0.5", "{}\t{}", "{},{},0.5,881250949", "{} {} 1e-3"])
def test_clean_files_take_the_fastest_parser(write, monkeypatch, row):
    monkeypatch.delattr(_edge_list, "split_lines")
    monkeypatch.delattr(_table, "plain_columns")
    assert ss.io.load(write("".join(row.format(k, k + 1) + "\n" for k in range(300)))).nnz == 300


def test_reading_takes_memory_in_proportion_to_the_entries(write, monkeypatch):
    monkeypatch.setattr(_text, "BLOCK", 1 << 14)
    _edge_list.read_edge_list(write("0,1,0.5\n"))  # imports SciPy
    path = write("".join(f"{k},{k % 977},0.5\n" for k in range(100_000)))
    tracemalloc.start()
    indices, values, _ = _edge_list.read_edge_list(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(array.nbytes for array in (*indices, values)) == 1_600_000
    assert peak < 2 * 1_600_000


@pytest.mark.parametrize(
    ("text", "options", "expected", "labels"),
    [
        ("b a\na c\n", {}, {("b", "a"): 1, ("a", "c"): 1}, ["bac", "bac"]),
        ("Friends\n\nb,a\n", {}, {("b", "a"): 1}, ["ba", "ba"]),
        ("Title;;\nwho;whom;how\nb;a;0,5\nc;a;2\n", {}, {("b", "a"): 0.5, ("c", "a"): 2}, ["bac", "bac"]),
        ("target,source,kind\nb,a,x\n", {}, {("a", "b"): 1}, ["ab", "ab"]),
        ("userId,movieId,rating,timestamp\n7,7,4,9\n8,7,3,9\n", {}, {("7", "7"): 4, ("8", "7"): 3}, ["78", "7"]),
        ("a\tx\t4\t881250949\n", {"shared": ()}, {("a", "x"): 4}, ["a", "x"]),
        ("a\tr\tb\nb\ts\tc\n", {}, {("a", "r", "b"): 1, ("b", "s", "c"): 1}, ["abc", "rs", "abc"]),
        ("head,tail,relation,score\na,b,r,2\n", {}, {("a", "r", "b"): 2}, ["ab", "r", "ab"]),
        ("a,1,b\n", {"ids": (0, 2, 1), "shared": (0, 1)}, {("a", "b", "1"): 1}, ["ab", "ab", "1"]),
        ("p,q,x,y\na,b,1,2\n", {"ids": ("q", "p"), "value": "y"}, {("b", "a"): 2}, ["ba", "ba"]),
        ("a,b,note\n", {"ids": (0, 1)}, {("a", "b"): 1}, ["ab", "ab"]),
        ("5,a,b\n", {"value": 0}, {("a", "b"): 5}, ["ab", "ab"]),
        ("a,b,5\n", {"value": False}, {("a", "b"): 1}, ["ab", "ab"]),
        ("p,q\na,b\n", {"header": True}, {("a", "b"): 1}, ["ab", "ab"]),
        ("u,v\n", {"header": False}, {("u", "v"): 1}, ["uv", "uv"]),
        ("source,target\n", {}, {}, ["", ""]),
    ],
)
def test_labelled(write, text, options, expected, labels):
    A, found = ss.io.load_labelled(write(text), **options)
    assert named_entries(A, found) == expected
    assert found == tuple(map(list, labels))


@pytest.mark.parametrize("separator", ",;\t ")
def test_names_stay_as_they_are(write, blocks, separator):
    names = ["#tag", "C#", "5%", "Zoë", "東京", "007", "7", "NA", "no\xa0break", "a b", "a,b;c", 'say "hi"', "# x"]
    fields = ['"' + name.replace('"', '""') + '"' if re.search('[ ,;"]', name) else name for name in names]
    A, labels = ss.io.load_labelled(write("".join(f"{field}{separator}#tag{separator}2\n" for field in fields)))
    assert labels[0] == names
    assert labels[0] is labels[1]
    assert named_entries(A, labels) == {(name, "#tag"): 2 for name in names}


@pytest.mark.parametrize(
    ("text", "options", "warns"),
    [
        ("actor,film\nann,Up\nbob,Up\n", {}, True),
        ("actor,film\nann,actor\n", {"shared": ()}, True),
        ("s\tp\to\na\tr\tb\n", {}, True),
        ("actor,film\nann,Up\n", {"header": False}, False),
        ("ann,bob\n" + "c,d\n" * 200 + "bob,c\n", {}, False),
        ("a\tr\tb\nc\tr\td\n", {}, False),
        ("a,b,1\nc,d,2\n", {}, False),
    ],
)
def test_a_first_row_that_may_be_a_header_is_named(write, recwarn, text, options, warns):
    A, _ = ss.io.load_labelled(write(text), **options)
    assert A.sum() >= text.count("\n")
    found = [each.filename for each in recwarn if re.search("a.csv, line 1: .*header=True", str(each.message))]
    assert found == [__file__] * warns


def test_labelled_dtype_and_format(write):
    A, _ = ss.io.load_labelled(write("a,b,2\n"), dtype=torch.float32, format="csc")
    assert (A.dtype, A.format) == (torch.float32, "csc")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (b"a,b\ncaf\xe9,caf\xe8\n", {}, "line 2: .*not valid UTF-8"),
        ("a,b\nc,\n", {}, "line 2: .*empty"),
        ('a,b\nc,d\n"e,f\ng,h\n', {}, "line 3: .*close each quote"),
        ("a,b\n# c,d\n", {}, "line 2: .*comment or an entry"),
        ("New York Boston\na b\nc d\n", {}, "line 1: expected 2 fields"),
        ("a,b,oops\nb,c,1\nc,a,2\n", {}, "line 1: .*header=True or header=False"),
        ("x,y,NA\nb,c,1\nc,a,2\n", {}, "line 1: 'NA' is not a number"),
        ("person,friend\na,b\n", {}, "line 1: .*header=True or header=False"),
        ("a,r,b,note\n", {}, "column 3.*holds text"),
        ("a,b\nc,d\n1,2\n", {}, "line 1: .*header=True or header=False"),
        ("a,b,1,2\n", {}, "column 2 or 3.*value="),
        ("p,q\na,b\n", {"ids": ("p", "z")}, "named 'z'.*'p', 'q'"),
        ("a,b\n", {"value": 2}, "no column 2"),
        ("a,b\n", {"ids": (0, 0)}, "twice"),
        ("a,b\n", {"shared": (0, 2)}, "outside 0..1"),
        ("\n", {}, "no entries"),
    ],
)
def test_labelled_bad_input(write, text, options, message):
    with pytest.raises(ValueError, match=message):
        ss.io.load_labelled(write(text), **options)


@pytest.mark.parametrize("options", [{"ids": "ab"}, {"ids": ()}, {"value": True}, {"shared": True}, {"header": 0}])
def test_labelled_bad_options(write, options):
    with pytest.raises(TypeError, match=next(iter(options))):
        ss.io.load_labelled(write("a,b\n"), **options)


def damaged(rng, text):
    for _ in range(rng.randint(1, 4)):
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice([*'019,;\t \n"#%.-eé', "", "9" * 20]) + text[at + rng.choice([0, 0, 1, 5]) :]
    return text


def outcome(read, path):
    try:
        result = read(path)
    except ValueError as error:
        assert str(error).startswith(f"{path}, line ")  # noqa: PT017
        return None
    return (result.shape, result.dtype, repr(entries(result))) if isinstance(result, torch.Tensor) else result[1]


@pytest.mark.filterwarnings("ignore:.*is read as an entry")
def test_fuzz_never_crashes_and_the_parsers_agree(write, monkeypatch):
    rng = random.Random(0)
    seeds = [*WEIGHTED.values(), "# shape: 9 9\n1,2,3\n4,5,6\n", "a,r,b\nb,s,c\n", "1;2;0,5\n3;4;1,250\n5;6;7\n"]
    for _ in range(600):
        path = write(damaged(rng, rng.choice(seeds)), rng.choice(["a.csv", "a.tns"]))
        outcome(ss.io.load_labelled, path)
        fast = outcome(lambda path: ss.io.load(path, format="coo"), path)
        with monkeypatch.context() as patch:
            patch.setattr(_edge_list, "_plain_columns", lambda *_: None)
            assert outcome(lambda path: ss.io.load(path, format="coo"), path) == fast, path.read_bytes()
