import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import deixis
from deixis_distill import dataset
from deixis_distill.curation import clustering, duplicates, kmeans, sampling, store
from deixis_distill.curation.config import TreeConfig
from deixis_distill.curation.lattice import Lattice
from deixis_distill.curation.sampling import (
    ClusterTree,
    allocate_budgets,
    sample_balanced,
    sample_uniform,
    select_lowest,
)
from deixis_distill.curation.store import Store
from deixis_distill.curation.tree import build_tree


def run_curation(source, size, out, **options):
    return deixis.curate(source, size, out=out, **options).read_text().splitlines()


def save_vectors(array, directory):
    np.save(directory / "vectors.npy", array)
    return directory / "vectors.npy"


def make_blobs(sizes, width=8, seed=0):
    rng = np.random.default_rng(seed)
    centers = np.repeat(rng.normal(size=(len(sizes), width)) * 5, sizes, axis=0)
    return (centers + rng.normal(size=centers.shape) * 0.3).astype(np.float32)


def compute_divergence_from_uniform(points):
    axis = np.arange(-3, 3, 0.02)
    along_x, along_y = (np.exp(-((axis[:, None] - points[:, side]) ** 2) / (2 * 0.5**2)) for side in (0, 1))
    density = along_x @ along_y.T
    density /= density.sum()
    return (density * np.log(density * density.size)).sum()


def measure_flatness(seed, directory):
    rng = np.random.default_rng(seed)
    gaussians = [rng.normal(centre, 0.5, (n, 2)) for centre, n in [((-1, -1), 7000), ((1, -1), 1000), ((0, 1), 500)]]
    points = Lattice(data := np.concatenate([*gaussians, rng.uniform(-3, 3, (500, 2))]))
    yield compute_divergence_from_uniform(data)
    for levels, nearest in [((300,), 1), ((1500, 300), 1), ((3000, 1000, 300), 1), ((3000, 1000, 300), 2)]:
        config = TreeConfig(levels=levels, resample=(nearest,) * len(levels), seed=seed)
        _, top = build_tree(points, config, Store(directory / f"{seed}-{len(levels)}-{nearest}"))
        yield compute_divergence_from_uniform(points.dequantize_points(top[:]))


def test_levels_and_resampling_flatten_centroids_in_published_order(tmp_path):
    values = np.array([list(measure_flatness(seed, tmp_path)) for seed in range(3)])
    print(values.mean(0).round(3))
    assert (np.diff(values) < 0).all()
    assert values[:, -1].mean() < 0.07


def test_selection_balances_rings(tmp_path):
    rng, sizes = np.random.default_rng(0), [20000, 200, 1000, 500, 8000]
    ring = np.repeat(range(5), sizes)
    offsets = rng.uniform(0.7, 1, len(ring)) * np.exp(2j * np.pi * rng.random(len(ring)))
    positions = np.array([-2.2 + 1j, 1j, 2.2 + 1j, -1.2 + 0.2j, 1.2 + 0.2j])[ring] + offsets
    source = save_vectors(np.stack([positions.real, positions.imag], axis=1), tmp_path)
    rows = run_curation(source, 1000, tmp_path / "out", tree={"levels": [1000, 300], "resample": [15, 2]})
    counts = np.bincount(ring[list(map(int, rows))])
    print(counts)
    assert len(set(rows)) == 1000
    assert counts.max() / counts.min() < 4


def test_spherical_kmeans_prevents_a_dominant_cluster(tmp_path):
    rng = np.random.default_rng(0)
    concepts = np.repeat(rng.normal(size=(60, 384)), 200 // np.arange(1, 61) + 3, axis=0)
    points, largest = Lattice(concepts + 1.5 * rng.normal(size=concepts.shape)), {}
    for spherical in (False, True):
        tree, _ = build_tree(points, TreeConfig(spherical=spherical), Store(tmp_path / str(spherical)))
        largest[spherical] = np.bincount(tree.get_ancestors()[:]).max() / len(points)
    assert largest[True] < 0.35 < largest[False]


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 20), st.integers(0, 99))
def test_find_nearest_is_exact(count, clusters, width, seed):
    points = Lattice(np.random.default_rng(seed).normal(1000, 1, (count + clusters, width)))[:].astype(np.int64)
    squared = ((points[:count, None] - points[count:]) ** 2).sum(2)
    labels, distances = kmeans.find_nearest(kmeans.to_tensor(points[:count]), kmeans.to_tensor(points[count:]))
    assert (labels.tolist(), distances.tolist()) == (squared.argmin(1).tolist(), squared.min(1).tolist())


@pytest.mark.parametrize("refine_up_to", [1, 1000])
def test_two_stage_kmeans_has_similar_inertia(refine_up_to, tmp_path, monkeypatch):
    points, config = Lattice(make_blobs([60] * 50)), TreeConfig(refine_up_to=refine_up_to, spherical=False)
    flat = clustering.cluster_points(points, 200, TreeConfig(spherical=False), Store(tmp_path / "flat"), [0])
    monkeypatch.setattr(clustering, "_MAX_SINGLE_STAGE_CLUSTERS", 0)
    clusters = clustering.cluster_points(points, 200, config, Store(tmp_path / "two"), [0])
    assert len(clusters.centroids) == 200
    assert (
        ((points[:] - clusters.centroids[:][clusters.labels[:]].astype(int)) ** 2).sum(1)
        == clusters.assignments[:][:, 1]
    ).all()
    assert clusters.assignments[:][:, 1].sum() < 1.3 * flat.assignments[:][:, 1].sum()


@given(st.lists(st.integers(0, 30), min_size=1, max_size=8), st.integers(0, 200))
def test_budget_allocation_matches_round_robin(sizes, budget):
    allocated = allocate_budgets(
        np.array([budget]), np.zeros(len(sizes), int), np.array(sizes), np.random.default_rng(0)
    )
    expected = [0] * len(sizes)
    for _ in range(min(budget, sum(sizes))):
        expected[min((n for n in range(len(sizes)) if expected[n] < sizes[n]), key=expected.__getitem__)] += 1
    assert sorted(allocated) == sorted(expected)
    assert (allocated <= sizes).all()


@given(st.integers(0, 99), st.floats(0, 1))
def test_sample_is_distinct_and_balanced_at_top_level(seed, fraction):
    rng = np.random.default_rng(seed)
    tree = [np.r_[np.arange(above), rng.integers(above, size=below - above)] for below, above in [(200, 30), (30, 4)]]
    allowed = rng.random(200) < 0.8
    excluded = store.Shards(lambda _: np.flatnonzero(~allowed)[:, None], [(~allowed).sum()])
    sampled = sample_balanced(ClusterTree(tree, [30, 4]), excluded, size := int(fraction * allowed.sum()), seed)
    assert len(set(sampled)) == size
    assert allowed[sampled].all()
    taken, available = (np.bincount(tree[1][tree[0]][which], minlength=4) for which in (sampled, allowed))
    assert (taken[taken < available] >= taken.max() - 1).all()


def test_new_sample_reuses_tree_and_keeps_previous_selection(tmp_path, monkeypatch):
    source, out = save_vectors(make_blobs([500, 20, 20]), tmp_path), tmp_path / "out"
    first = run_curation(source, 50, out)
    monkeypatch.delattr(kmeans, "fit_kmeans")
    assert run_curation(source, 50, out) == first
    assert run_curation(source, 50, out, seed=1) != first
    assert [file.read_text().split() for file in out.glob("selected-*.txt")] == [first]
    assert len(set(run_curation(source, 540, out))) == 540
    with pytest.raises(deixis.UserError, match="its tree"):
        run_curation(source, 50, out, tree={"levels": [9]})
    with pytest.raises(deixis.UserError, match="other images"):
        run_curation(save_vectors(make_blobs([540]), tmp_path), 50, out)


@pytest.mark.parametrize("saves", [1, 4, 9, 30])
def test_interrupted_run_resumes_to_same_selection(saves, tmp_path, monkeypatch):
    monkeypatch.setattr(clustering, "_MAX_SINGLE_STAGE_CLUSTERS", 20)
    source, save, written = save_vectors(make_blobs([200, 30, 10]), tmp_path), store.Store._save_part, []

    def fail_once(self, number, array):
        written.append(self._get_path(number))
        if len(written) == saves:
            raise KeyboardInterrupt
        save(self, number, array)

    monkeypatch.setattr(store.Store, "_save_part", fail_once)
    with pytest.raises(KeyboardInterrupt):
        run_curation(source, 40, tmp_path / "out")
    resumed = run_curation(source, 40, tmp_path / "out")
    assert len(written) == len(set(written)) + 1
    assert resumed == run_curation(source, 40, tmp_path / "whole")


def test_identical_points_nan_rows_and_near_duplicates(tmp_path):
    assert len(set(run_curation(save_vectors(np.ones((30, 4)), tmp_path), 20, tmp_path / "same"))) == 20
    vectors = np.random.default_rng(0).normal(size=(60, 64)).astype(">f4")
    vectors[40:], vectors[3, 1], vectors[5], vectors[7] = vectors[10:30] + 0.01, np.nan, np.inf, 1e30
    rows = run_curation(source := save_vectors(vectors, tmp_path), 38, tmp_path / "out", near_duplicates=0.99)
    assert set(map(int, rows)) == set(range(40)) - {3, 5}
    with pytest.raises(deixis.UserError, match=r"Only 38 of 60 .* 2 unreadable.* 20 near-duplicates"):
        run_curation(source, 39, tmp_path / "out", near_duplicates=0.99)


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (np.zeros((4, 3)), {}, "has 4 images, so 5 cannot"),
        (np.zeros((9, 3)), {"tree": {"levels": [10]}}, "9 images cannot form 10 clusters"),
        (np.zeros(9), {}, r"shape \(9,\)"),
        (np.zeros((9, 2, 2)), {}, r"shape \(9, 2, 2\)"),
        (np.full((9, 2), "a"), {}, "Give numbers"),
        (np.full((9, 2), None), {}, "not a complete numeric NumPy array"),
        (np.full((9, 2), np.nan), {}, "No image of the pool"),
    ],
)
def test_invalid_input_is_rejected(array, options, message, tmp_path):
    with pytest.raises(deixis.UserError, match=message):
        run_curation(save_vectors(array, tmp_path), 5, tmp_path / "out", **options)


def test_unreadable_images_and_evaluation_copies_are_excluded(scenes, pretrained, command, tmp_path):
    pool, held_out = shutil.copytree(scenes / "train", tmp_path / "pool"), tmp_path / "held"
    (pool / "broken.jpg").write_text("no image")
    (pool / "00002.png").rename(pool / '"><script>.png')
    held_out.mkdir()
    shutil.copy(pool / "00000.png", held_out / "same.png")
    Image.open(pool / "00001.png").save(held_out / "saved-again.bmp")
    options = ["--model", pretrained / "dinov2-registers", "--exclude", held_out, "eval_cosine=0.99999"]
    assert command("curate", pool, "--size", 28, "--out", tmp_path / "out", *options)[0] == 0
    names = {line.rsplit("/", 1)[1] for line in (tmp_path / "out/selected.txt").read_text().splitlines()}
    assert {file.name for file in pool.iterdir()} - names == {"broken.jpg", "00000.png", "00001.png"}
    report = (tmp_path / "out/report.html").read_text()
    assert "data:image/jpeg" in report
    assert "<script>" not in report


def test_embed_rows_map_to_paths(run, scenes, command, tmp_path):
    command("embed", run / "student", scenes / "train", "--out", tmp_path / "features.npz")
    rows = run_curation(tmp_path / "features.npz", 9, tmp_path / "out")
    paths = run_curation(tmp_path / "features.npz", 9, tmp_path / "out", images=scenes / "train")
    assert paths == [str(scenes / f"train/{int(row):05d}.png") for row in rows]


def test_pipeline_distills_on_selection(recipes, run, scenes, tmp_path):
    overrides = {"curation": {"size": 12, "model": str(run / "student")}, "student.validation_images": 0}
    loaded = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            dataset,
            "load_for_resolution",
            lambda i, *a, load=dataset.load_for_resolution: loaded.add(str(i)) or load(i, *a),
        )
        for _ in range(2):
            deixis.train(recipes["pipeline"], scenes / "train.json", out=tmp_path, overrides=overrides)
    assert loaded == set((tmp_path / "curation/selected.txt").read_text().splitlines())
    assert len(loaded) == 12


@given(st.integers(0, 99), st.integers(1, 60))
def test_streaming_selection_matches_sorting(seed, chunk_size):
    rng = np.random.default_rng(seed)
    labels, keys, budgets = rng.integers(5, size=60), rng.integers(6, size=60), rng.integers(8, size=5)
    chunks = [(np.arange(60)[chunk], labels[chunk], keys[chunk]) for chunk in store.split_range(60, chunk_size)]
    members = (sorted(np.flatnonzero(labels == label), key=keys.__getitem__) for label in range(5))
    expected = sorted(index for indices, budget in zip(members, budgets) for index in indices[:budget])
    assert select_lowest(chunks, budgets).tolist() == expected


def test_stratified_subset_is_distinct_and_proportional(monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_STRATUM_SIZE", 100)
    indices = sample_uniform(250, 51, np.random.default_rng(0))
    assert (np.diff(indices) > 0).all()
    assert np.bincount(indices // 100).tolist() == [20, 20, 11]


def test_selection_does_not_depend_on_chunk_size(tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, "_MAX_MEAN_GROUP_SIZE", 100)
    source = save_vectors(make_blobs([400, 50, 20]), tmp_path)
    options = {"near_duplicates": 0.9995, "tree": {"refine_up_to": 30, "levels": [40, 6], "resample": [1, 3]}}
    expected = run_curation(source, 60, tmp_path / "one-chunk", **options)
    monkeypatch.setattr(store, "LABEL_CHUNK_ROWS", 64)
    assert run_curation(source, 60, tmp_path / "chunked", **options) == expected
    assert len(list((tmp_path / "chunked/tree/level-1/labels").iterdir())) == 8
    assert "<h2>Near-duplicates" in (tmp_path / "chunked/report.html").read_text()


def test_memory_does_not_grow_with_the_pool(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "LABEL_CHUNK_ROWS", 2**15)
    peak_bytes, options = {}, {"tree": {"levels": [16, 4], "resample": [2, 1], "rounds": 1}}
    # The first run also imports modules.
    for count in (100, 2**17, 2**20):
        source = save_vectors(np.random.default_rng(0).normal(size=(count, 2)).astype(np.float16), tmp_path)
        tracemalloc.start()
        run_curation(source, 50, tmp_path / str(count), **options)
        peak_bytes[count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    # One int8 per image would reach this bound.
    assert peak_bytes[2**20] - peak_bytes[2**17] < 2**20 - 2**17


@pytest.mark.gpu
def test_gpu_selection_equals_cpu_selection(tmp_path):
    source = save_vectors(make_blobs([9000, 300, 100] * 2, width=384), tmp_path)
    on_gpu = run_curation(source, 500, tmp_path / "gpu", tree={"rounds": 1}, device="cuda")
    assert on_gpu == run_curation(source, 500, tmp_path / "cpu", tree={"rounds": 1}, device="cpu")
