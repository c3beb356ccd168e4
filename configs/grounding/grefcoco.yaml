# gRefCOCO, whose expressions have any number of targets. Set student=DIRECTORY.
base: grounding/refcoco-joint
expressions: {per_image: 32}
