# RefCOCO, RefCOCO+ and RefCOCOg together. Set student=DIRECTORY, and give each set as --data.
base: grounding/refcoco
vlm:
  text_experts: {count: 8, active: 2}
  shared_experts: {count: 4, active: 1}
train: {steps: 40000, max_epochs: 20}
