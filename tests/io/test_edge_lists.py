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
from sparsum.io._table import body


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
        monkeypatch.setattr("sparsum.io._table.head.SAMPLE_ROWS", 6)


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
    "i, j, v": "i,j,v\n0,1,1.5\n4,2,-2\n",
    "tail first": "tail,head,cost\n0,1,1.5\n4,2,-2\n",
    "head first": "head,tail,cost\n0,1,1.5\n4,2,-2\n",
    "networkx": "0 1 {'weight': 1.5, 'colour': 'a, \"b\" # c'}\n4 2 {'weight': np.float64(-2.0)}\n",
    "networkx with commas": "0,1,{'n': 3, 'weight': 1.5}\n4,2,{'weight': -2}\n",
    "write.table": '"from" "to" "w"\n"x" 0 1 1.5\n"y" 4 2 -2\n',
    "write.table without quotes": "a\tb\tc\n1\t0\t1\t1.5\n2\t4\t2\t-2\n",
    "Gephi": "Source,Target,Type,Id,Label,Weight\n0,1,Directed,0,,1.5\n4,2,Directed,1,,-2\n",
    "KONECT": "% asym signed\n% 2 4 4\n0 1 1.5 881250949\n4 2 -2 891717742\n",
    "numbered rows": "No.,a,b,w\n1,0,1,1.5\n2,4,2,-2\n",
    "a NUL at the end": "0 1 1.5\n4 2 -2\n\0",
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
        ("a.txt", "c roads\np sp 3 1\na 1 2 7\n", 2, "DIMACS"),
        ("a.txt", "% a graph\n4 4\n2 3\n1 3\n1 2 4\n3\n", 2, "METIS"),
        ("a.txt", "*Vertices 2\n1 2\n", 1, "Pajek"),
        ("a.txt", "0x1 2\n" + "1 2\n" * 9, 1, "'0x1' is not an integer"),
        ("a.txt", "0 1 {}\n" * 9 + "1 2 {'cost': 4}\n", 10, "value='cost'"),
        ("a.txt", "0 1 {}\n" * 9 + "1 2 {'weight': }\n", 10, "not a dict"),
        ("a.csv", "from,to,dist\n" + "1,2,\n" * 9 + "2,3,4\n", 2, "missing"),
        ("a.csv", "1,2\n#N/A,3\n", 2, "'#N/A' is not an integer"),
        ("a.tsv", "#DIV/0!\t3\n1\t2\n", 1, "'#DIV/0!' is not an integer"),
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


@pytest.mark.parametrize(
    "row",
    [
        "{},{},7",
        "{};{};0,5",
        "{}, {}, 0.5",
        "{}\t{}",
        '"{}","{}",5',
        "{};{};1;",
        "  {}  {} 1e-3",
        "{}::{}::5::881250949",
    ],
)
def test_clean_files_take_the_fastest_parser(write, monkeypatch, row):
    monkeypatch.delattr(body, "split_lines")
    path = write("".join(row.format(k, k + 1) + "\n" for k in range(300)))
    assert ss.io.load(path).nnz == ss.io.load_labelled(path)[0].nnz == 300


def test_reading_takes_memory_in_proportion_to_the_entries(write, monkeypatch):
    monkeypatch.setattr(_text, "BLOCK", 1 << 14)
    ss.io.load(write("0,1,0.5\n"))  # for the imports
    path = write("".join(f"{k},{k % 977},0.5\n" for k in range(100_000)))
    tracemalloc.start()
    A = ss.io.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert A.nnz == 100_000
    assert peak < 3 * A.nbytes


@pytest.mark.parametrize(
    ("text", "options", "expected", "labels"),
    [
        ("b a\na c\n", {}, {("b", "a"): 1, ("a", "c"): 1}, ["bac", "bac"]),
        ("Friends\n\nb,a\n", {}, {("b", "a"): 1}, ["ba", "ba"]),
        ("Title;;\nwho;whom;how\nb;a;0,5\nc;a;2\n", {}, {("b", "a"): 0.5, ("c", "a"): 2}, ["bac", "bac"]),
        ("target,source,kind\nb,a,x\n", {}, {("a", "b"): 1}, ["ab", "ab"]),
        ("userId,movieId,rating,timestamp\n7,7,4,9\n8,7,3,9\n", {}, {("7", "7"): 4, ("8", "7"): 3}, ["78", "7"]),
        ("a\tx\t4\t881250949\n", {"shared": (), "value": 2}, {("a", "x"): 4}, ["a", "x"]),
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
        ("a b {}\nb c {'weight': 2}\n", {}, {("a", "b"): 1, ("b", "c"): 2}, ["abc", "abc"]),
        ("a b {'n': 3, 'weight': 2}\n", {"value": "n"}, {("a", "b"): 3}, ["ab", "ab"]),
        ("(0, 0) (0, 1) {'at': (1, 2)}\n", {}, {("(0, 0)", "(0, 1)"): 1}, [["(0, 0)", "(0, 1)"]] * 2),
        ("e\u0301,a,1\n\xe9,a,2\n", {}, {("\xe9", "a"): 3}, ["\xe9a", "\xe9a"]),
        ("1::1::5::978300760\n", {}, {("1", "1"): 5}, ["1", "1"]),
        ("% bip unweighted\n1 2\n2 2\n", {}, {("1", "2"): 1, ("2", "2"): 1}, ["12", "2"]),
        ("a,b,2\n", {"symmetric": True}, {("a", "b"): 2, ("b", "a"): 2}, ["ab", "ab"]),
        ("a,b,2\nb,c,1\na,b,5\n", {"reduce": "mean", "rows": ["a"]}, {("a", "b"): 3.5}, ["a", "abc"]),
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


@pytest.mark.parametrize("text", ["ann,bob\n" + "c,d\n" * 200 + "bob,c\n", "a\tr\tb\nc\tr\td\n", "a,b,1\nc,d,2\n"])
def test_a_first_row_like_the_others_is_an_entry(write, text):
    assert ss.io.load_labelled(write(text))[0].sum() >= text.count("\n")


# A table that could mean two things, one of the calls that its refusal shows, and what that call gives.
DOUBTFUL = [
    ("0,1,1.5,881250949\n", "ids=(0, 1), value=2", {(0, 1): 1.5}),
    ("1 2 1082040961\n1 2 1082414391\n", "ids=(0, 1), value=False", {(1, 2): 2}),
    ("1 2 0\n1 2 1082414391\n", "ids=(0, 1), value=False", {(1, 2): 2}),
    ("a,b,created\n1,2,20240131\n", "ids=('a', 'b'), value=False", {(1, 2): 1}),
    ("from,to,num\n1,2,7\n2,1,3\n", "ids=('from', 'to'), value='num'", {(1, 2): 7, (2, 1): 3}),
    ("node,count\n1,5\n", "ids=('node',), value='count'", {(1,): 5}),
    ("from,to,cost,length\n1,2,3,4\n", "ids=('from', 'to'), value='length'", {(1, 2): 4}),
    ("from,to,time_s\n1,2,2.5\n", "ids=('from', 'to'), value='time_s'", {(1, 2): 2.5}),
    ("row,source,target\n0,5,6\n", "ids=('source', 'target'), value=False", {(5, 6): 1}),
    ("distance,node1,node2\n7,1,2\n", "ids=('node1', 'node2'), value='distance'", {(1, 2): 7}),
    ("Nr,town,city\n1,5,6\n", "ids=('town', 'city'), value=False", {(5, 6): 1}),
    ("x,town,city\n" + "".join(f"{k},5,6\n" for k in range(9)), "ids=('town', 'city'), value=False", {(5, 6): 9}),
    ("review_id,user_id,business_id\n0,1,2\n", "ids=('user_id', 'business_id'), value=False", {(1, 2): 1}),
    ("i,j,k\n0,1,2\n", "ids=('i', 'j', 'k'), value=False", {(0, 1, 2): 1}),
    ("i,j,k,value\n0,1,2,2.5\n", "ids=('i', 'j', 'k'), value='value'", {(0, 1, 2): 2.5}),
    ("5 5 2\n0 1 2\n1 2 3\n", "header=True", {(0, 1): 2, (1, 2): 3}),
    ("3 3\n2 3\n1 3\n1 2\n", "header=False", {(3, 3): 1, (2, 3): 1, (1, 3): 1, (1, 2): 1}),
    ("from,to\n7,5,6\n", "header=True, ids=(0, 1), value=2", {(7, 5): 6}),
    (",a,b\n3,0,1\n3,1,0\n", "ids=(0, 'a'), value='b'", {(3, 0): 1, (3, 1): 0}),
]
DOUBTFUL_NAMES = [
    ("actor,film\nann,Up\nbob,Up\n", "header=True", {("ann", "Up"): 1, ("bob", "Up"): 1}),
    ("0,1\nann,Up\nbob,Up\n", "header=True", {("ann", "Up"): 1, ("bob", "Up"): 1}),
    ("user1 item1\nuser2 item2\n", "header=False", {("user1", "item1"): 1, ("user2", "item2"): 1}),
    ("s\tp\to\na\tr\tb\n", "header=True", {("a", "r", "b"): 1}),
    ("0260881\tis_a\t0260622\n", "ids=(0, 1, 2), value=False", {("0260881", "is_a", "0260622"): 1}),
]


@pytest.mark.parametrize(("text", "call", "expected"), DOUBTFUL + DOUBTFUL_NAMES)
def test_a_refusal_shows_the_first_rows_and_calls_that_work(write, text, call, expected):
    load = ss.io.load if (text, call, expected) in DOUBTFUL else ss.io.load_labelled
    with pytest.raises(ValueError, match=re.escape(repr(text.splitlines()[0]))) as caught:
        load(write(text))
    calls = re.findall(r"\(\.\.\., (.*?)\)(?: or |$)", str(caught.value))
    results = {each: load(write(text), **eval(f"dict({each})")) for each in calls}
    assert (entries(results[call]) if load is ss.io.load else named_entries(*results[call])) == expected


@pytest.mark.parametrize("text", ["0 1 {'weight': Fraction(1, 3)}\n", "a,b,w\n0,1,unknown\n1,2,unknown\n0,2,2.5\n"])
def test_a_value_that_is_no_number_never_becomes_one(write, text):
    with pytest.raises(ValueError, match="is not a number"):
        ss.io.load(write(text))


def test_codes_that_no_other_row_uses_are_an_entry(write):
    assert ss.io.load_labelled(write("P04637 Q00987\nP38398 Q99728\n"))[1][0][:2] == ["P04637", "Q00987"]


ONCE, BOTH = {(1, 2): 3, (2, 2): 1}, {(1, 2): 3, (2, 1): 3, (2, 2): 1}


@pytest.mark.parametrize(
    ("name", "text", "options", "shape", "expected"),
    [
        ("a.txt", "# Undirected graph: a.txt\n1 2 3\n2 2 1\n", {}, (3, 3), BOTH),
        ("a.txt", "# Undirected graph: a.txt\n1 2 3\n2 2 1\n2 1 3\n", {}, (3, 3), BOTH),
        ("a.txt", "# Undirected graph: a.txt\n1 2 3\n2 2 1\n", {"symmetric": False}, (3, 3), ONCE),
        ("out.karate", "% sym positive\n1 2 1\n2 2 1\n2 1 2\n", {}, (3, 3), BOTH),
        ("out.films", "% bip weighted\n1 4 3\n", {}, (2, 5), {(1, 4): 3}),
        ("ratings.dat", "1::4::3::978300760\n", {}, (2, 5), {(1, 4): 3}),
        ("a.txt", "1 2 3\n2 2 1\n2 1 1\n", {"symmetric": True, "reduce": "amax"}, (3, 3), BOTH),
        ("a.txt", "1 2 3\n2 2 1\n1 2 9\n", {"reduce": "amin"}, (3, 3), ONCE),
        (
            "a.txt",
            "1 2 3\n2 2 1\n",
            {"symmetric": True, "rows": [-1, 0, 2]},
            (3, 3),
            {(k, j): v for k in (0, 2) for j, v in ((1, 3), (2, 1))},
        ),
        ("a.txt", "1 2 3\n2 2 1\n", {"rows": slice(None, 0, -1), "size": (3, 4)}, (2, 4), {(1, 2): 3, (0, 2): 1}),
        ("a.txt", "1 2 3\n2 2 1\n", {"rows": torch.tensor([False, True, False])}, (1, 3), {(0, 2): 3}),
        ("a.txt", "a 1 2 3\ne 2 2 1\n", {"ids": (1, 2)}, (3, 3), ONCE),
        ("a.txt", "9 2\n1 2 3\n2 2 1\n", {"header": True}, (3, 3), ONCE),
        ("a.csv", "from,to,linked\n1,2,True\n2,0,false\n", {}, (3, 3), {(1, 2): 1, (2, 0): 0}),
        ("a.csv", "from,to,lines\n1,2,3\n2,2,1\n", {}, (3, 3), ONCE),
        ("a.csv", "from,to,number\n1,2,3\n2,0,3\n", {}, (3, 3), {(1, 2): 3, (2, 0): 3}),
        ("a.csv", "from,to,edge_id\n1,2,3\n2,0,1\n", {}, (3, 3), {(1, 2): 1, (2, 0): 1}),
        ("a.txt", "3 1\n1 2\n2 3\n", {}, (4, 4), {(3, 1): 1, (1, 2): 1, (2, 3): 1}),
        ("a.txt", "1 2 {'weight': 3, 'tags': set()}\n2 2 {'weight': True}\n", {}, (3, 3), ONCE),
        ("a.csv", "head,relation,tail\n1,0,2\n", {}, (2, 1, 3), {(1, 0, 2): 1}),
        ("a.tns", "1 2 3\n", {"value": False}, (1, 2), {(0, 1): 1}),
        ("a.tns", "3 1 2\n", {"value": 0}, (1, 2), {(0, 1): 3}),
    ],
)
def test_what_files_say_and_options_settle(write, name, text, options, shape, expected):
    A = ss.io.load(write(text, name), **options)
    assert (A.shape, entries(A)) == (shape, expected)


@pytest.mark.parametrize(
    ("name", "text", "options", "error", "message"),
    [
        ("a.txt", "1 2\n2 1\n3 1\n", {"symmetric": True}, ValueError, r"both \(1, 2\) and \(2, 1\).*reduce='amax'"),
        ("a.txt", "1 2 1\n2 1 3\n", {"symmetric": True}, ValueError, "reduce='amax'"),
        ("a.tns", "1 2 1\n", {"symmetric": True}, ValueError, "same rows and columns"),
        ("a.txt", "0 1 1e6\n", {"dtype": torch.float16}, ValueError, "cannot hold the value 1000000"),
        ("a.txt", "0 1 1e39\n", {"dtype": torch.bfloat16}, ValueError, "cannot hold"),
        ("a.txt", "0 1 6e4\n" * 2, {"dtype": torch.float16}, ValueError, "sum of duplicates"),
        ("a.txt", "0 1\n", {"rows": [2]}, IndexError, "2 rows"),
        ("a.txt", "0 1\n", {"rows": 1}, TypeError, "rows must be"),
        ("a.txt", "0 1\n", {"reduce": "max"}, ValueError, "reduce must be"),
        ("a.mtx", "", {"ids": (0, 1)}, ValueError, "ids= means nothing"),
        ("a.gr", "", {}, ValueError, "DIMACS"),
        ("a.graph", "", {}, ValueError, "METIS"),
    ],
)
def test_options_that_cannot_be_met(write, name, text, options, error, message):
    with pytest.raises(error, match=message):
        ss.io.load(write(text, name), **options)


@pytest.mark.parametrize("name", ["a.csv", "a.tns"])
@pytest.mark.parametrize("values", [[[0.0, 2.25], [1082040961.0, 0]], [[0, 0], [0, 0]]])
def test_a_saved_file_is_refused_wherever_it_is_cut(write, name, values):
    ss.io.save(path := write("", name), A := ss.asarray(values))
    whole = path.read_bytes()
    assert entries(ss.io.load(write(whole[:-1], name))) == entries(A)
    for length in range(len(whole) - 1):
        with pytest.raises(ValueError, match=name):
            ss.io.load(write(whole[:length], name))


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
        ("a,b,oops\nb,c,1\nc,a,2\n", {}, "line 1: .*header=True.*header=False"),
        ("x,y,NA\nb,c,1\nc,a,2\n", {}, "line 1: 'NA' is not a number"),
        ("person,friend\na,b\n", {}, "line 1: .*header=True.*header=False"),
        ("a,r,b,note\n", {}, "'note' is not a number.*value=False"),
        ("a,b\nc,d\n1,2\n", {}, "line 1: .*header=True.*header=False"),
        ("a,b,1,2\n", {}, "column 2 or 3.*value=3"),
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
        assert str(error).startswith(str(path))  # noqa: PT017
        return None
    return (result.shape, result.dtype, repr(entries(result))) if isinstance(result, torch.Tensor) else result[1]


def test_fuzz_never_crashes_and_the_parsers_agree(write, monkeypatch):
    rng = random.Random(0)
    seeds = [*WEIGHTED.values(), "# shape: 9 9\n1,2,3\n4,5,6\n", "a,r,b\nb,s,c\n", "1;2;0,5\n3;4;1,250\n5;6;7\n"]
    for _ in range(600):
        path = write(damaged(rng, rng.choice(seeds)), rng.choice(["a.csv", "a.tns"]))
        named = outcome(ss.io.load_labelled, path)
        fast = outcome(lambda path: ss.io.load(path, format="coo"), path)
        with monkeypatch.context() as patch:
            patch.setattr(body, "arrow_columns", lambda *_, **__: None)
            assert outcome(lambda path: ss.io.load(path, format="coo"), path) == fast, path.read_bytes()
            assert outcome(ss.io.load_labelled, path) == named, path.read_bytes()
