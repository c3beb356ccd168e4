"""Model directories, delta checkpoints, format migrations, disk caches and atomic file writes."""
