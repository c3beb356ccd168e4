import re

import numpy as np
import pytest

import deixis

FIGURE = re.compile(r'<figure class="([\w-]+)">.*?<small>(?:row )?(.*?)</small>.*?<figcaption>\1</figcaption>')


@pytest.mark.parametrize("seed", range(3))
def test_report_statuses_match_selection(seed, tmp_path):
    rng = np.random.default_rng(seed)
    originals = np.repeat(3 * rng.normal(size=(4, 32)), [200, 40, 9, 3], axis=0) + rng.normal(size=(252, 32))
    copied = rng.choice(252, 12, replace=False)
    np.save(source := tmp_path / "vectors.npy", np.concatenate([originals, 2 * originals[copied]]))
    selected = deixis.curate(source, 60, out=tmp_path / "out", seed=seed, near_duplicates=0.999).read_text().split()
    report = (tmp_path / "out/report.html").read_text()

    figures = FIGURE.findall(report)
    assert {status for status, _ in figures} == {"kept", "dropped", "near-duplicate"}
    for status, row in figures:
        assert (status == "kept") == (row in selected)
        assert (status == "near-duplicate") == (int(row) >= 252)
    clusters = re.findall(r"Cluster (\d+)", report)
    assert len(clusters) == len(set(clusters)) > 1
    pairs = np.array([int(row) for _, row in FIGURE.findall(report.split("<h2>Near-duplicates")[1])]).reshape(8, 2)
    assert np.array_equal(pairs[:, 0], copied[pairs[:, 1] - 252])
    assert f"{seed} for sampling" in report


def test_report_names_model_and_files(pretrained, scenes, tmp_path):
    model = str(pretrained / "dinov2-registers")
    selected = deixis.curate(scenes / "test", 3, out=tmp_path / "out", model=model).read_text()
    report = (tmp_path / "out/report.html").read_text()
    assert model in report
    statuses = {name: status for status, name in FIGURE.findall(report)}
    assert statuses == {
        path.name: "kept" if path.name in selected else "dropped" for path in (scenes / "test").iterdir()
    }
