# The paper's comparison at a small budget: grounding/base, trained on sentences alone. Set student=DIRECTORY.
base: grounding/base
head: {text_styles: false, exemplars: false}
scales: [1]
mosaic: 0
expressions: {per_image: 16, more_sentences: 0, sentences_weight: 1, labeller: null, regions: null}
loss: {feature: 0}
validation_images: 100
train: {steps: 500, max_minutes: null, tokens: 16384, warmup: 0.1, compile: false, save_minutes: 10}
