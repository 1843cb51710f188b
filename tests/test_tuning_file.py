"""The tuning file. The fixture is as format 1 was first written: add others beside it, and never change it."""

import dataclasses
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tilewright.config.lowering import LoweringConfig
from tilewright.errors import Error
from tilewright.tuning.file import Entry, Measured, read_entries, write_entry

FIXTURE = Path(__file__).parent / "fixtures" / "tuning-format-1.toml"
CONFIG = LoweringConfig((64, 32), 128, (64, 32), (1, 2), stages=3, store_stages=4)
TUNED = Entry(
    "contraction_bf16_512x512x512_2b938d4a", "sm_90a", CONFIG, None, "output", Measured(132, 4.0, 5.0, 12, 24)
)
BETTER = dataclasses.replace(TUNED, config=dataclasses.replace(CONFIG, stages=2), measured=Measured(132, 3, 5, 18, 18))


@pytest.fixture
def path(tmp_path):
    return Path(shutil.copy(FIXTURE, tmp_path / "tuning.toml"))


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def test_format_1_opens_whole():
    softmax = LoweringConfig((4, 128), 128, (1, 128), (1, 4), (1, 4, 1))
    staging = {"stages": 3, "store_stages": 1, "occupancy": 2, "splits": 2}
    shuffled = LoweringConfig((64, 64), 64, (32, 32), (1, 2), (1, 1, 64), shuffles=((64, 8), (32, 8)), **staging)
    patched = LoweringConfig((128, 64), 64, (64, 64), (1, 2), patch=(8, 16), halo_stages=2)
    assert read_entries(FIXTURE) == (
        TUNED,
        Entry("contraction_f32_96x128x256_864d2962", "cpu-avx2", None, None, "output", Measured(2, 50.5, 50.5, 36, 0)),
        Entry("sweep_f32_nxn_eded9ed7", "sm_90a", softmax, (0, 4096)),
        Entry("contraction_bf16_2048x64x576_4ab9295a", "sm_80", shuffled),
        Entry("contraction_bf16_100352x64x576_00000000", "sm_90a", patched),
    )


def test_a_file_from_windows_reads_alike(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_entries(path) == read_entries(FIXTURE)


def test_a_new_measurement_replaces_only_its_own_entry(path):
    write_entry(path, BETTER)
    assert path.read_text() == FIXTURE.read_text().replace(str(TUNED), str(BETTER))
    assert read_entries(path) == (BETTER, *read_entries(FIXTURE)[1:])


@pytest.mark.parametrize("change", ["stages = 3  # mine", "stages = 4"])
def test_an_entry_that_a_person_touched_stays(path, change):
    edit(path, "stages = 3", change)
    before = path.read_text()
    write_entry(path, BETTER)
    assert path.read_text() == f"{before}\n{BETTER}"
    assert (read_entries(path)[0].measured is None) == (change == "stages = 4"), "a changed config is the person's own"


def test_writers_at_once_lose_nothing(tmp_path):
    (link := tmp_path / "link.toml").symlink_to(tmp_path / "new" / "tuning.toml")
    entries = [dataclasses.replace(TUNED, results=(n, n), name='a"\\\\\U0001f600') for n in range(24)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda entry: write_entry(link, entry), entries))
    assert set(read_entries(link)) == set(entries)
    assert link.is_symlink()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "its format is 2, and this release reads format 1"),
        ("format = 1", "", "starts with the line `format = 1`"),
        ("reduction = 128", "reduction = 12 8", r"at line 11"),
        ("reduction = 128", "reduction = 128.5", "entry 1: reduction has 128.5 where it takes a whole number"),
        ("reduction = 128", "", "entry 1: the config lacks reduction"),
        ("stages = 3", "stage = 3", "a config has no field 'stage'; its fields are workgroup,"),
        ("stages = 3", "stages = -1", "stages has -1"),
        ("thread = [1, 2]", "thread = 2", "thread has 2 where it takes a list of 2"),
        ('target = "sm_80"', 'target = "sm80"', "entry 4: there is no target 'sm80'"),
        ("_eded9ed7", "", "entry 3: 'sweep_f32_nxn' is not the key of a dispatch"),
        ("[0, 4096]", "[4096, 0]", "is empty"),
        ("results =", "result =", "an entry has no field 'result'"),
        ("tried = 12", 'tried = "12"', "tried has '12'"),
    ],
)
def test_a_mistake_is_named_and_the_file_is_left_alone(path, old, new, message):
    edit(path, old, new)
    before = path.read_bytes()
    for use in (read_entries, lambda path: write_entry(path, BETTER)):
        with pytest.raises(Error, match=f"tuning.toml.*{message}"):
            use(path)
    assert path.read_bytes() == before
