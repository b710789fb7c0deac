# The demo's outside test set: smaller lesions in uneven light, as a phone would take them.
count: 200
seed: 1
size: 64
masks: 0.5
artifact_labels: 1.0
style: clinical
