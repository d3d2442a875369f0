"""Replacing a file never lets more people read it."""

import os
import stat

import pytest
from diffusion_lfm.engine.files import replacing, write_bytes

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it is about POSIX permissions")


def mode_of(file):
    return stat.S_IMODE(file.stat().st_mode)


@pytest.mark.parametrize("mode", [0o600, 0o400, 0o640, 0o666], ids=oct)
def test_a_replaced_file_keeps_its_mode(tmp_path, mode):
    file = tmp_path / "file"
    file.touch()
    file.chmod(mode)
    with replacing(file) as partial:
        partial.write_bytes(b"new")
        assert mode_of(partial) == 0o600
    assert (file.read_bytes(), mode_of(file)) == (b"new", mode)


def test_a_new_file_follows_the_umask_unless_it_is_private(tmp_path):
    (tmp_path / "plain").touch()
    write_bytes(tmp_path / "file", b"")
    assert mode_of(tmp_path / "file") == mode_of(tmp_path / "plain")
    write_bytes(tmp_path / "file", b"", private=True)
    assert mode_of(tmp_path / "file") == 0o600


def test_saving_over_a_private_repository_keeps_it_private(lfm, tmp_path):
    lfm.save_pretrained(tmp_path)
    (tmp_path / "diffusion.safetensors").chmod(0o600)
    lfm.save_pretrained(tmp_path)
    assert mode_of(tmp_path / "diffusion.safetensors") == 0o600
