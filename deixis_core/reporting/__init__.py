"""Console output, HTML reports, plots and feature visualizations."""
