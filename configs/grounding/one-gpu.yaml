# An open-vocabulary grounder for one GPU of 24 GB, from sentences, detection labels or both. Set student=DIRECTORY.
base: grounding/base
resolution: {max_pixels: 200704}  # 448²
scales: [1, 0.786, 0.571]  # 448², 352² and 256²
train: {steps: 30000, max_epochs: 20, max_minutes: null, tokens: 14112, validate_every: 5000, save_every: 1000}
