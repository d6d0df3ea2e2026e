# Frappe as implicit feedback: only its positive rows are used.
extends: ../data.yaml
workdir: runs/frappe-implicit
data: {implicit: true, group: user, item: item}
model: {dim: 32}
train: {objective: pairwise, epochs: 60, patience: 3, learning_rate: 0.2}
export: {exclude_seen: false}  # people open the same apps again
