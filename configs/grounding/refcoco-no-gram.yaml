# The paper's middle setting: a distilled student, without Gram anchoring. Set student=DIRECTORY.
base: grounding/refcoco
loss: {gram: 0}
