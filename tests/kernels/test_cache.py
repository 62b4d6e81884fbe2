"""The disk cache of compiled kernels."""

import importlib.util
import shutil
from pathlib import Path

import pytest
from numba.core import caching

from tnlib.kernels import cache


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that imports a package of one kernel, as a new process would."""
    monkeypatch.setattr(cache.numba.config, "CACHE_DIR", "")
    shutil.copy(cache.__file__, tmp_path)
    (tmp_path / "helper.py").write_text("STEP = 1")
    (tmp_path / "kernel.py").write_text("def advance(x):\n    return x + STEP")

    def imported(name):
        spec = importlib.util.spec_from_file_location("tests.kernels", tmp_path / f"{name}.py")
        module = importlib.util.module_from_spec(spec)
        exec(compile(Path(spec.origin).read_text(), spec.origin, "exec"), vars(module))
        return module

    def kernel():
        module = imported("kernel")
        module.STEP = imported("helper").STEP
        return imported("cache").cached_jit()(module.advance)

    return kernel


def test_a_second_process_compiles_nothing(install):
    assert (install()(1), install()(1.5)) == (2, 2.5)
    kernel = install()
    assert (kernel(1), kernel(1.5)) == (2, 2.5)
    assert not kernel.stats.cache_misses


def test_a_change_to_a_helper_compiles_again(install, tmp_path):
    assert install()(1) == 2
    (tmp_path / "helper.py").write_text("STEP = 5")
    assert install()(1) == 6


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:900] + b"\xff" * 9 + data[909:]],
)
def test_a_damaged_file_is_replaced(install, tmp_path, damage):
    install()(1)
    (file,) = tmp_path.rglob("*.nbc")
    file.write_bytes(damage(file.read_bytes()))
    for n_misses in (1, 0):
        kernel = install()
        assert (kernel(1), len(kernel.stats.cache_misses)) == (2, n_misses)


def test_a_kernel_compiles_when_the_disk_is_full(install, monkeypatch):
    def write_bytes(path, content):
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert install()(1) == 2


def test_a_kernel_compiles_where_no_cache_can_be_written(install, monkeypatch):
    monkeypatch.setattr(caching.CacheImpl, "_locator_classes", [])
    assert install()(1) == 2
