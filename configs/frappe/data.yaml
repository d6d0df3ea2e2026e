# Frappe: app use in context, by Baltrunas, Church, Karatzoglou and Oliver (2015). Research only.
# The Frappe_x1 split is at https://github.com/reczoo/Datasets.
workdir: runs/frappe
data:
  train: ${XFM_DATA:-data}/frappe/train.csv.gz
  validation: ${XFM_DATA:-data}/frappe/validation.csv.gz
  test: ${XFM_DATA:-data}/frappe/test.csv.gz
  label: label
fields:
  user:      {type: categorical}
  daytime:   {type: categorical}
  weekday:   {type: categorical}
  isweekend: {type: categorical}
  homework:  {type: categorical}
  weather:   {type: categorical}
  country:   {type: categorical}
  city:      {type: categorical}
  item:      {type: categorical, side: item}
  cost:      {type: categorical, side: item}
