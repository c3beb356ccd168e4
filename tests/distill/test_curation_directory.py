import shutil

import pytest

import deixis
from deixis_core.serialization.files import lock_output


def test_model_is_identified_by_content_and_directory_is_locked(pretrained, scenes, tmp_path):
    def run_curation(model, size):
        return deixis.curate(scenes / "test", size, out=tmp_path / "out", model=str(tmp_path / model))

    shutil.copytree(pretrained / "dinov3", tmp_path / "model")
    run_curation("model", 2)
    (tmp_path / "model").rename(tmp_path / "moved")
    assert len(run_curation("model", 3).read_text().splitlines()) == 3
    assert len(run_curation("moved", 4).read_text().splitlines()) == 4
    with lock_output(tmp_path / "out", is_directory=True), pytest.raises(deixis.UserError, match="Another job"):
        run_curation("moved", 5)
    shutil.copytree(pretrained / "dinov2-registers", tmp_path / "moved", dirs_exist_ok=True)
    with pytest.raises(deixis.UserError, match="other weights"):
        run_curation("moved", 5)
