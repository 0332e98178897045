import importlib.util
from pathlib import Path

import pytest


def doubler():
    Path("mine.py").exists() or Path("mine.py").write_text(
        "from reverie.maths.jit import kernel\n@kernel\ndef double(x):\n    return 2 * x\n"
    )
    spec = importlib.util.spec_from_file_location("mine", Path("mine.py").resolve())
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.double


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[::-1]])
def test_a_damaged_cache_is_compiled_again_and_mended(suffix, damage):
    assert doubler()(2) == 4
    (file,) = Path().rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert doubler()(3) == 6
    assert ((mended := doubler())(4), len(mended.stats.cache_hits)) == (8, 1)


def test_a_full_cache_costs_only_the_caching(monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile._open_for_write", refuse)
    assert doubler()(2) == 4


def test_code_that_another_process_wrote_under_the_same_number_is_not_run():
    double = doubler()
    assert (double(2), double(0.25)) == (4, 0.5)
    for_integers, for_floats = sorted(Path().rglob("*.nbc"))
    for_floats.write_bytes(for_integers.read_bytes())
    assert ((again := doubler())(0.25), len(again.stats.cache_hits)) == (0.5, 0)
    assert ((mended := doubler())(0.25), len(mended.stats.cache_hits)) == (0.5, 1)
