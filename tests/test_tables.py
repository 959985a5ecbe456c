import csv
import io

import astropy.units as u
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import MaskedColumn, QTable, Table
from astropy.time import Time
from hypothesis import given
from hypothesis import strategies as st

from xstack import InputError, tables
from xstack.cube.table import read_table
from xstack.paths import locate
from xstack.tables import Column, read_rows

COLUMNS = (
    Column("name", ("id",), text=True),
    Column("vx", unit="pix/h", required=True),
    Column("fwhm", unit="pix", limits=(0.5, 50)),
)
CLEAN = {"name": ["a", "b"], "vx": [1.5, -2], "fwhm": [3, 2.5]}


def read(source, **options):
    if isinstance(source, str | bytes):
        content, source = source, locate("memory://tables/t.csv")
        source.write_bytes(content.encode() if isinstance(content, str) else content)
    rows = read_rows(source, COLUMNS, **options)
    return {column.name: rows[column.name].tolist() for column in COLUMNS}


@pytest.mark.parametrize(
    "text",
    [
        "name,vx,fwhm\ra,1.5,3\rb,\u22122,2.5",
        "\ufeffsep=;\r\nID;VX;FWHM;\r\na;1,500;3;\r\n;;;\r\nb;-2;2,5;\r\n",
        "The name and vx and fwhm of each\n\n# name vx fwhm\na 1.5 3\n# c 7 7\nb\t-2   2.5\n",
        "# columns: name, vx, fwhm\nfwhm,vx,name\n3,1.5,a\n\ufeffFWHM,VX,Name\n2.5,-2,b\n",
        "```csv\nname,vx,fwhm\na,1.5,3\nb,-2,2.5\n```\n",
        "| name | vx | fwhm |\n|---|--:|---|\n| a | 1.5 | 3 |\n| b | -2 | 2.5 |\n",
        'name,note,vx,fwhm\n"a" ,"two,\nlines ""here""",1.5,3\n# it is 5"\nb,#1,-2,"2,5"\n',
        "name vx [pix / d] fwhm (px)\na 36 3\nname vx [pix / d] fwhm (px)\nb -48 2.5\n",
        "name,vx,fwhm\n,pixels/day,px\na,36,3\nb,-48,2.5\n",
        "name,vx,fwhm\n# -,[pix/d],[pix]\na,36,3\nb,-48,2.5\n",
        "name\tvx\tfwhm\tvx2\tΔvx\na\t1.5\t3\t\t\nb\t-2\t2,500\t9\t9\n",
    ],
)
def test_a_table_reads_the_same_however_it_is_typed(text):
    assert read(text) == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line names the columns"),
        ("name,fwhm\na,3\n", "line 1: no column vx"),
        ("name,id,vx\na,b,1\n", "line 1: name is named twice"),
        ("name,vx\n\na,fast\n", "line 3: vx is 'fast'"),
        ("name,vx\na,inf\n", "line 2: .* finite"),
        ("name,vx,fwhm\na,1,51\n", "line 2: .* from 0.5 to 50"),
        ("name,vx,fwhm\na,1\nb,1,2\n", "line 2: 2 values for 3"),
        ("name,vx,\na,1,5\n", "line 2: 3 values for 2"),
        ("name;vx\na;1,234\n", "line 2: .* 1.234 or 1234"),
        ("name;vx\na;2,5\nb;1.234\n", "line 3: .* 1.234 or 1234"),
        ('name,vx,fwhm\na,"1,234",2.5\n', "line 2: .* 1.234 or 1234"),
        ("name,vx [arcsec/h]\na,1\n", "vx is in 'arcsec/h'.* pix/h"),
        ("name,vx (approx)\na,1\n", "vx is in 'approx'"),
        ("a,1\nname,vx\nb,2\n", "line 1: a row above the heading"),
        ("vx,fwhm\n1,2\nfwhm,vx\n3,4\n", "line 3"),
        ("# vx fwhm\n1 2\n# fwhm vx\n3 4\n", "line 3: a heading that differs"),
        ("# vx fwhm\n1 2\n# vx[pix/d] fwhm\n3 4\n", "line 3: a heading that differs"),
        ("name,vx\n#1,2\n", "line 2 may be a row or a comment"),
        ('name,vx,note\na,1,"\nb,2,"\n', "line 2: a quote is not closed"),
        (b"name,vx\n\xe9,1\n", "line 2: not UTF-8"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_line(text, message):
    with pytest.raises(InputError, match=rf"t\.csv.*{message}"):
        read(text)


@given(
    rows=st.lists(st.tuples(st.text('ab ,;|"é', max_size=5), st.floats(-1e9, 1e9), st.floats(0.5, 50)), max_size=6),
    order=st.permutations(range(3)),
    separator=st.sampled_from(",;\t| "),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n# a note\n"]),
    title=st.sampled_from(["", "\ufeff", "Night 3\n", "# name, vx and fwhm\n"]),
    mark=st.sampled_from(".,"),
)
def test_what_is_written_is_read(rows, order, separator, ending, title, mark):
    text = io.StringIO()
    cells = [[name, *(f"{number:.17e}".replace(".", mark) for number in numbers)] for name, *numbers in rows]
    for row in [["Name", "VX", "fwhm"], *cells]:
        csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL).writerow([row[at] for at in order])
    found = read(title + text.getvalue().replace("\r\n", ending))
    assert list(zip(*found.values(), strict=True)) == [(name.strip(), *numbers) for name, *numbers in rows]


def test_damage_to_one_row_is_refused_or_stays_in_that_row():
    random = np.random.default_rng(0)
    for _ in range(300):
        line = list("b,-2.25,2.5")
        for _ in range(random.integers(1, 4)):
            line[random.integers(1, len(line))] = random.choice(["", *',;"# \t.-e0\0'])
        try:
            found = read(f"name,vx,fwhm\na,1,2\n{''.join(line)}\nc,3,4\n")
        except InputError as error:
            assert "line 3" in str(error)
        else:
            assert len(found["vx"]) == 3 and found["vx"][::2] == [1, 3]


@pytest.mark.parametrize("suffix", [None, ".ecsv", ".parquet", ".FITS", ".txt"])
@pytest.mark.parametrize("kind", [Table, QTable])
def test_astropy_tables_keep_their_units_and_gaps(tmp_path, suffix, kind):
    width = MaskedColumn([3.0, 9.0], mask=[False, True], unit="pix")
    source = kind({"ID": ["a", "b"], "VX": [36, -48] * u.pix / u.day, "fwhm": width, "other": [[1, 2], [3, 4]]})
    if suffix:
        formats = {".parquet": "parquet", ".FITS": "fits"}
        source.write(tmp_path / f"t{suffix}", format=formats.get(suffix, "ascii.ecsv"))
        source = tmp_path / f"t{suffix}"
    np.testing.assert_equal(read(source), {**CLEAN, "fwhm": [3, np.nan]})


def test_times_are_utc_and_double():
    columns, time = [Column("mjd_utc", unit="d")], Time([60000.5], format="mjd")
    assert read_rows(Table({"mjd_utc": time.tai}), columns)["mjd_utc"] == pytest.approx([60000.5], abs=1e-9)
    with pytest.raises(InputError, match="single precision"):
        read_rows(Table({"mjd_utc": np.float32([60000.5])}), columns)


def test_files_that_are_not_one_table_are_refused(tmp_path):
    hdu = fits.table_to_hdu(Table(CLEAN))
    fits.HDUList([fits.PrimaryHDU(), hdu, hdu.copy()]).writeto(tmp_path / "two.fits")
    for name in ("bad.ecsv", "bad.parquet", "bad.fits"):
        (tmp_path / name).write_text("name,vx\na,1\n")
    for path in [*tmp_path.iterdir(), tmp_path, tmp_path / "absent.csv"]:
        with pytest.raises(InputError, match=path.name):
            read(path)


def test_large_tables_are_refused(monkeypatch):
    for source in ("name,vx\na,1\nb,2\n", Table(CLEAN)):
        with pytest.raises(InputError, match="more than 1 rows"):
            read(source, max_rows=1)
    monkeypatch.setattr(tables, "MAX_BYTES", 5)
    with pytest.raises(InputError, match="GB at most"):
        read("name,vx\na,1\n")


def test_the_table_of_exposures_may_have_gaps_and_be_ecsv(tmp_path):
    (tmp_path / "t.csv").write_text("file,fwhm,zp,psf\nraw/A.fits,3,,\nb.fits,,0,b_psf.fits\n")
    Table.read(tmp_path / "t.csv").write(tmp_path / "t.ecsv")
    for path in tmp_path.iterdir():
        assert read_table(locate(path)) == {"a.fits": {"fwhm": 3}, "b.fits": {"zero_point": 0, "psf": "b_psf.fits"}}
