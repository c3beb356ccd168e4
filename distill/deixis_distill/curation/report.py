"""Renders a self-contained HTML report of what a selection kept and dropped."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html import escape

import numpy as np

from deixis_core.data.images import load_preview
from deixis_core.data.shards import ImageCollection
from deixis_core.errors import UserError
from deixis_core.reporting import html, plots
from deixis_distill.curation.duplicates import get_search_groups, normalize_vectors
from deixis_distill.curation.sampling import ClusterTree, sample_uniform, select_lowest
from deixis_distill.curation.store import Rows, Shards, count_labels, iter_labels, split_range

_GALLERY_CLUSTERS, _GALLERY_PAIRS, _IMAGES_PER_CLUSTER, _MAX_BARS = 8, 8, 8, 300
_STYLE = """
.images { display: flex; flex-wrap: wrap; gap: .4rem; margin-bottom: 1rem }
.images figure { width: 106px; border: 3px solid var(--mark); display: grid; grid-template-rows: 1fr auto }
.images img { width: 106px; height: 96px; object-fit: contain } .images small { padding: .2rem; font-size: 11px }
.images figcaption { background: var(--mark); color: white; font-size: 13px; text-align: center }
.kept { --mark: #1f6fd0 } .dropped { --mark: #666 } .near-duplicate { --mark: #a34a00 }
"""


@dataclass(frozen=True)
class SelectionReport:
    """A point is a usable image. `vectors`, `duplicates` and `selected` all use point indices."""

    tree: ClusterTree
    vectors: Rows
    pool_indices: Rows
    """Each point's index in the pool."""
    duplicates: Shards | None
    selected: np.ndarray
    images: ImageCollection | None

    def render_page(self, settings: Mapping[str, str], counts: Mapping[str, int]) -> str:
        leaf_labels, leaf_count = self.tree.point_labels, self.tree.cluster_counts[0]
        pool_sizes = self.tree.sum_sizes(count_labels(leaf_labels, leaf_count))
        kept_sizes = self.tree.sum_sizes(count_labels(leaf_labels[self.selected], leaf_count))
        levels = [["level", "clusters", "largest in the pool", "largest selected", "evenness before", "after"]]
        for level, (before, after) in enumerate(zip(pool_sizes, kept_sizes), 1):
            sizes = (f"{number:,}" for number in (level, len(before), before.max(), after.max()))
            levels.append([*sizes, f"{_compute_evenness(before):.0%}", f"{_compute_evenness(after):.0%}"])
        by_size = (-before).argsort(kind="stable")
        bars = np.arange(0, len(before), math.ceil(len(before) / _MAX_BARS))
        series = {"in the pool": before[by_size[bars]].tolist(), "kept": after[by_size[bars]].tolist()}
        sections = [
            "<p>" + "<br>".join(f"<b>{name}:</b> {escape(value)}" for name, value in settings.items()) + "</p>",
            html.render_table([["images", ""], *([name, f"{count:,}"] for name, count in counts.items())]),
            html.render_table(levels),
            "<p><small>Evenness is the perplexity of the cluster sizes, divided by the cluster count.</small></p>",
            "<h2>Sizes of the top clusters</h2>",
            plots.render_bar_chart((bars + 1).tolist(), series, "cluster, largest first", "images"),
            *self._render_galleries(before, after, by_size.argsort() + 1),
            *self._render_duplicates(),
        ]
        return html.render_page(f"{len(self.selected):,} selected", sections, _STYLE)

    def _render_galleries(self, before: np.ndarray, after: np.ndarray, ranks: np.ndarray) -> Iterator[str]:
        """Show top clusters, given their sizes before and after selection and their ranks by size."""
        kept_fractions = after / before
        is_reduced = after * before.sum() < before * after.sum()
        ascending, descending = np.lexsort((-before, kept_fractions)), np.lexsort((-before, -kept_fractions))
        galleries = {
            ("Most reduced", "a smaller fraction than"): ascending[is_reduced[ascending]],
            ("Least reduced", "at least the same fraction as"): descending[~is_reduced[descending]],
        }
        shown = np.concatenate([clusters[:_GALLERY_CLUSTERS] for clusters in galleries.values()])
        examples = self._sample_members(shown, len(before))
        for (title, comparison), clusters in galleries.items():
            if count := min(len(clusters), _GALLERY_CLUSTERS):
                yield f"<h2>{title}</h2>"
                yield f"<p>{count} of the {len(clusters):,} top clusters that kept {comparison} the whole pool.</p>"
            for cluster in clusters[:count]:
                # Kept and dropped images appear in about their true proportion, with at least one of each.
                dropped, kept = examples[cluster]
                max_kept = _IMAGES_PER_CLUSTER - min(len(dropped), 1)
                kept_count = int(np.clip(round(_IMAGES_PER_CLUSTER * kept_fractions[cluster]), 1, max_kept))
                kept = kept[: max(kept_count, _IMAGES_PER_CLUSTER - len(dropped))]
                yield f"<p><b>Cluster {ranks[cluster]:,}</b>: {after[cluster]:,} of {before[cluster]:,} kept</p>"
                yield self._render_figures([*kept, *dropped][:_IMAGES_PER_CLUSTER])

    def _sample_members(self, clusters: np.ndarray, cluster_count: int) -> dict[int, list[np.ndarray]]:
        """Return a random sample of the dropped points and one of the kept points, for each of the top `clusters`."""

        def get_strata(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
            return 2 * labels + self._is_selected(points)

        top_labels, rng = self.tree.get_ancestors(), np.random.default_rng(0)
        budgets = np.zeros((cluster_count, 2), int)
        budgets[clusters] = _IMAGES_PER_CLUSTER
        chunks = ((x, get_strata(x, labels), rng.random(len(x), np.float32)) for x, labels in iter_labels(top_labels))
        points = select_lowest(chunks, budgets.flatten())
        strata = get_strata(points, top_labels[points])
        return {c: [rng.permutation(points[strata == 2 * c + is_kept]) for is_kept in (0, 1)] for c in clusters}

    def _render_duplicates(self) -> Iterator[str]:
        if not self.duplicates:
            return
        shown = self.duplicates[sample_uniform(len(self.duplicates), _GALLERY_PAIRS, np.random.default_rng(0))][:, 0]
        yield f"<h2>Near-duplicates</h2><p>{len(shown)} of {len(self.duplicates):,}, each after its closest match.</p>"
        yield '<div class="figures">'
        for point in shown.tolist():
            cosine, match = self._find_match(point)
            yield f"<div>Cosine {cosine:.3f}{self._render_figures([match, point])}</div>"
        yield "</div>"

    def _find_match(self, point: int) -> tuple[float, int]:
        """Return the highest cosine between `point` and an earlier point of its search group, and that point."""
        groups, _ = get_search_groups(self.tree)
        (group,), (unit,) = groups[point : point + 1], normalize_vectors(self.vectors[point : point + 1])
        candidates = np.concatenate([x[(labels == group) & (x < point)] for x, labels in iter_labels(groups)])
        chunks = split_range(len(candidates))
        cosines = np.concatenate([(normalize_vectors(self.vectors[candidates[x]]) @ unit).cpu() for x in chunks])
        return float(cosines.max()), int(candidates[cosines.argmax()])

    def _is_selected(self, points: np.ndarray | int) -> np.ndarray:
        return self.selected.take(self.selected.searchsorted(points), mode="clip") == points

    def _render_figures(self, points: list[int]) -> str:
        figures = []
        for point in points:
            is_duplicate = self.duplicates and len(self.duplicates.read_key_range(point, point + 1))
            status = "kept" if self._is_selected(point) else "near-duplicate" if is_duplicate else "dropped"
            content = self._render_image(int(self.pool_indices[point : point + 1][0]))
            figures.append(f'<figure class="{status}">{content}<figcaption>{status}</figcaption></figure>')
        return f'<div class="images">{"".join(figures)}</div>'

    def _render_image(self, index: int) -> str:
        if self.images is None:
            return f"<small>row {index}</small>"
        name = f"<small>{escape(self.images.get_manifest_line(index).rsplit('/', 1)[-1])}</small>"
        try:
            return f'<div><img alt="" src="{html.encode_data_uri(load_preview(self.images[index], 160))}">{name}</div>'
        except UserError:
            return f"<div>unreadable {name}</div>"


def _compute_evenness(sizes: np.ndarray) -> float:
    fractions = sizes[sizes > 0] / sizes.sum()
    return float(np.exp(-(fractions * np.log(fractions)).sum()) / len(sizes))
