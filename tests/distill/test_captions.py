import pytest

from deixis import UserError
from deixis_distill.captions import Caption, is_caption_file, read_captions

ROWS = [Caption("a.jpg", 'A "red" car, parked'), Caption("b/b.PNG", "1984")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.tsv", 'filepath\ttitle\na.jpg\tA "red" car, parked\nb/b.PNG\t1984\n'),
        ("t.CSV", '\ufeffTitle,id,FilePath\r\n"A ""red"" car, parked",1,a.jpg\r\n\r\n,,\r\n1984,2,b/b.PNG'),
        ("t.csv", 'My photos\n\nimage;caption;\na.jpg;"A ""red""\ncar, parked";\nb/b.PNG; 1984 ;seen\n'),
        ("t.txt", 'image,caption\na.jpg,A "red" car, parked\nb/b.PNG,1984\n'),
        ("t.token", 'a.jpg#0\tA "red" car, parked\nb/b.PNG#0\t1984\n'),
        (
            "t.jsonl",
            '{"image": "a.jpg", "text": "A \\"red\\" car, parked"}\n\n{"filepath": "b/b.PNG", "caption": "1984"}',
        ),
    ],
)
def test_table_variants_parse_to_the_same_rows(name, text, tmp_path):
    (path := tmp_path / name).write_bytes(text.encode())
    assert is_caption_file(path)
    assert read_captions(path) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('filepath\ttitle\na.jpg\t"A car\nb.jpg\tA bus\n', "line 2 has a stray quotation mark"),
        ('filepath\ttitle\na.jpg\t"A car\nb.jpg\t12"\n', "line 2 is not closed"),
        ("title,filepath\nA car, parked,a.jpg\n", "line 2 has more cells"),
        ("filepath,title\na.jpg,A car\nTotal,1\n", "line 3 has 'Total'"),
        ("photo,title\na.jpg,A car\n", "no column is called filepath"),
        ("filepath,title,title\na.jpg,A car,Ein Auto\n", "title appears twice"),
        ("filepath,words,source\na.jpg,A car,web\n", "no column is called title"),
        ("filepath,split\na.jpg,train\n", "no column is called title"),
        ("filepath,title\n", "no captions"),
    ],
)
def test_ambiguous_table_is_rejected(text, message, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_captions(tmp_path / "t.csv")
