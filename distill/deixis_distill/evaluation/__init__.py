"""The paper's encoder evaluations: kNN, zero-shot classification, retrieval and a linear segmentation probe."""
