# The teacher truncated to 6 layers per tower. The bottom 4 start frozen, and are unfrozen in the first half of the run.
base: clip/one-gpu
image: {timm: null, teacher_layers: 6}
text: {transformer: null, teacher_layers: 6}
freeze: {image: 4, text: 4, thaw_by: 0.5}
loss: {intermediate: 0.3, relational: 1.0}
