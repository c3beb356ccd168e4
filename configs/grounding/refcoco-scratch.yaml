# The paper's baseline: the same model with a randomly initialized vision encoder.
base: grounding/refcoco-no-gram
encoder: {}
vlm: {text_encoder: google/siglip2-so400m-patch16-naflex}
