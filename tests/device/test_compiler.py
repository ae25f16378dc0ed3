import ctypes
import os

from lowtide.device.compiler import compiled


def test_a_library_that_is_cut_off_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWTIDE_CACHE", str(tmp_path))
    (source := tmp_path / "seven.cpp").write_text('extern "C" int seven() { return 7; }')
    compiled(source, "own")
    (stored,) = (tmp_path / "own").iterdir()
    os.truncate(stored, stored.stat().st_size // 3)
    assert ctypes.CDLL(str(compiled(source, "own"))).seven() == 7
    assert compiled(source, "own") == stored and ctypes.CDLL(str(stored)).seven() == 7
