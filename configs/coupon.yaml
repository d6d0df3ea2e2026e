# In-vehicle coupon recommendation, by Wang, Rudin, Doshi-Velez, Liu, Klampfl and MacNeille (2017):
# data set 603 of the UCI Machine Learning Repository.
workdir: runs/coupon
data:
  train: ${XFM_DATA:-data}/coupon/coupons.csv.gz
  label: Y
fields:
  destination: {type: categorical}
  passanger: {type: categorical}
  weather: {type: categorical}
  temperature: {type: categorical}
  time: {type: categorical}
  coupon: {type: categorical}
  expiration: {type: categorical}
  gender: {type: categorical}
  age: {type: categorical}
  maritalStatus: {type: categorical}
  has_children: {type: categorical}
  education: {type: categorical}
  occupation: {type: categorical}
  income: {type: categorical}
  car: {type: categorical}
  Bar: {type: categorical}
  CoffeeHouse: {type: categorical}
  CarryAway: {type: categorical}
  RestaurantLessThan20: {type: categorical}
  Restaurant20To50: {type: categorical}
  toCoupon_GEQ15min: {type: categorical}
  toCoupon_GEQ25min: {type: categorical}
  direction_same: {type: categorical}
