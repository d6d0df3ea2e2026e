# Fold 1 of MQ2008, from LETOR 4.0 by Tao Qin and Tie-Yan Liu (Microsoft Research).
workdir: runs/mq2008
data:
  train: ${XFM_DATA:-data}/mq2008/S[123].txt.gz
  validation: ${XFM_DATA:-data}/mq2008/S4.txt.gz
  test: ${XFM_DATA:-data}/mq2008/S5.txt.gz
  format: libsvm
  label: label
  group: qid
