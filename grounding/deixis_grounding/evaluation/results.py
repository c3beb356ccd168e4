"""The scores of a finished evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from deixis_grounding.data.records import ImageRecord
from deixis_grounding.evaluation.evaluator import Evaluator, describe_split
from deixis_grounding.evaluation.metrics import Scores
from deixis_grounding.evaluation.tables import Table, build_benchmark_table, build_detection_tables, build_query_tables


@dataclass(frozen=True)
class EvaluationResult:
    results: dict[str, Scores]
    """The scores of each split, as `--json` prints them."""
    combined: Evaluator
    combined_scores: Scores
    has_several_datasets: bool

    @classmethod
    def from_evaluators(
        cls,
        evaluators: Mapping[str, Evaluator],
        scored: Mapping[str, Sequence[ImageRecord]],
        total: Mapping[str, Sequence[ImageRecord]],
        *,
        has_several_datasets: bool = False,
    ) -> Self:
        """Compute the scores. For each split, `scored` holds the records of `total` that are not training images."""
        results = {
            split: evaluator.compute_scores() | describe_split(scored[split], len(total[split]) - len(scored[split]))
            for split, evaluator in evaluators.items()
        }
        combined = Evaluator.combine(evaluators.values())
        combined_scores = combined.compute_scores() if len(results) > 1 else next(iter(results.values()))
        return cls(results, combined, combined_scores, has_several_datasets)

    def build_leading_tables(self) -> list[Table]:
        """Return the table that compares several datasets, and the detection tables, where they apply."""
        benchmark = [build_benchmark_table(self.results)] if self.has_several_datasets else []
        return benchmark + build_detection_tables(self.results, self.combined_scores)

    def build_tables(self) -> list[Table]:
        """Return the tables for the terminal."""
        return self.build_leading_tables() + build_query_tables(self.results, self.combined_scores)
