"""The grounding model and its heads. Tensor names end in their shape, by the legend in `deixis_core.nn`."""
