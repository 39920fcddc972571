"""Paths, and the protection of users' files from the outputs of commands."""

from pathlib import Path

import pytest

from experiments.utils import file_io


def test_output_replaces_only_an_unmodified_earlier_output(tmp_path):
    path = tmp_path / "new/summary.md"
    for content in (b"first", b"second"):
        file_io.write_output(path, content)
    assert path.read_bytes() == b"second"
    path.write_bytes(b"second, with the user's notes")
    with pytest.raises(ValueError, match=r"summary\.md exists.*--overwrite"):
        file_io.write_output(path, b"third")
    assert path.read_bytes() == b"second, with the user's notes"
    file_io.write_output(path, b"third", overwrite=True)
    assert path.read_bytes() == b"third"


def test_renamed_output_and_output_of_another_owner_are_protected(tmp_path):
    file_io.write_output(tmp_path / "a", b"content")
    file_io.write_output(tmp_path / "b", b"content", owner="run")
    for path in ((tmp_path / "a").rename(tmp_path / "backup"), tmp_path / "b"):
        with pytest.raises(ValueError, match="--overwrite"):
            file_io.check_output(path)


@pytest.mark.parametrize("link_method", [None, "symlink_to", "hardlink_to"])
@pytest.mark.parametrize("input_name", ["support/cat/1.png", "support"])
def test_input_is_never_replaced(tmp_path, link_method, input_name):
    path = input_file = tmp_path / "support/cat/1.png"
    input_file.parent.mkdir(parents=True)
    input_file.write_bytes(b"image")
    if link_method:
        getattr(path := tmp_path / "link", link_method)(input_file)
    with pytest.raises(ValueError, match=r"would replace the input .*1\.png"):
        file_io.write_output(path, b"export", overwrite=True, inputs=[tmp_path / input_name])
    assert path.read_bytes() == b"image"


def test_target_of_a_link_in_an_input_directory_is_never_replaced(tmp_path):
    (tmp_path / "1.png").write_bytes(b"image")
    (tmp_path / "support").mkdir()
    (tmp_path / "support/cycle").symlink_to(tmp_path / "support")
    (tmp_path / "other.png").write_bytes(b"image")
    (tmp_path / "support/link.png").symlink_to(tmp_path / "1.png")
    file_io.check_output(tmp_path / "other.png", overwrite=True, inputs=[tmp_path / "support"])
    with pytest.raises(ValueError, match="would replace the input"):
        file_io.check_output(tmp_path / "1.png", overwrite=True, inputs=[tmp_path / "support"])


def test_output_in_an_input_directory_can_be_written_again(tmp_path):
    for content in (b"first", b"second"):
        file_io.write_output(tmp_path / "ten.json", content, inputs=[tmp_path])
    assert (tmp_path / "ten.json").read_bytes() == b"second"


def test_directory_and_dangling_link_are_not_replaced(tmp_path):
    with pytest.raises(ValueError, match="not a regular file"):
        file_io.check_output(tmp_path, overwrite=True)
    (tmp_path / "link").symlink_to(tmp_path / "missing")
    with pytest.raises(ValueError, match="--overwrite"):
        file_io.check_output(tmp_path / "link")


@pytest.mark.parametrize("path", ["s3://bucket/run", "https://host/run", "gs://", Path("gs://b/r")])
def test_unsupported_url_is_rejected(path):
    with pytest.raises(ValueError, match="neither a local path nor gs://"):
        file_io.to_path(path)


def test_local_path_stays_local():
    assert file_io.to_path("/gs/runs") == Path("/gs/runs")
    assert file_io.to_path("~/run") == Path.home() / "run"
