# Drawn lesions for the demo. Figures measured on them are not results.
count: 1600
seed: 0
size: 64
masks: 0.8 # the share of images that come with a lesion mask
artifact_labels: 0.7 # the share that come with artifact labels
style: dermoscopic
