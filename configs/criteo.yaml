# The first 19,999 rows of Criteo Labs' display-ads log (2014), from https://ailab.criteo.com.
workdir: runs/criteo
data:
  train: ${XFM_DATA:-data}/criteo/sample.tsv.gz
  label: click
  columns: [click, i1, i2, i3, i4, i5, i6, i7, i8, i9, i10, i11, i12, i13, c1, c2, c3, c4, c5,
            c6, c7, c8, c9, c10, c11, c12, c13, c14, c15, c16, c17, c18, c19, c20, c21, c22,
            c23, c24, c25, c26]
fields:
  i1: {type: numeric}
  i2: {type: numeric}
  i3: {type: numeric}
  i4: {type: numeric}
  i5: {type: numeric}
  i6: {type: numeric}
  i7: {type: numeric}
  i8: {type: numeric}
  i9: {type: numeric}
  i10: {type: numeric}
  i11: {type: numeric}
  i12: {type: numeric}
  i13: {type: numeric}
  c1: {type: categorical}
  c2: {type: categorical}
  c3: {type: categorical}
  c4: {type: categorical}
  c5: {type: categorical}
  c6: {type: categorical}
  c7: {type: categorical}
  c8: {type: categorical}
  c9: {type: categorical}
  c10: {type: categorical}
  c11: {type: categorical}
  c12: {type: categorical}
  c13: {type: categorical}
  c14: {type: categorical}
  c15: {type: categorical}
  c16: {type: categorical}
  c17: {type: categorical}
  c18: {type: categorical}
  c19: {type: categorical}
  c20: {type: categorical}
  c21: {type: categorical}
  c22: {type: categorical}
  c23: {type: categorical}
  c24: {type: categorical}
  c25: {type: categorical}
  c26: {type: categorical}
# The sample is too small to learn interactions from, so strong L2 keeps them small.
train: {l2: 0.5, learning_rate: 0.05, average: 0.8}
