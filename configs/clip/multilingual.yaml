# A multilingual text tower for the teacher's frozen image tower, from captions with a `translation` column.
base: clip/one-gpu
image: {timm: null, teacher_layers: all}
text: {transformer: null, pretrained: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2}
freeze: {image: all, text: 1}  # This also freezes the token embeddings, which preserves unseen languages.
loss: {feature: 10}
train: {steps: 20000, max_epochs: 10, tokens: 12544, lr: 2.0e-4}
