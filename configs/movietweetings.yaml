# MovieTweetings 100K, by Simon Dooms: https://github.com/sidooms/MovieTweetings, with each
# rating joined to its film's genres.
workdir: runs/movietweetings
data:
  train: ${XFM_DATA:-data}/movietweetings/ratings.csv.gz
  label: rating
fields:
  user:   {type: categorical}
  movie:  {type: categorical, side: item}
  genres: {type: multi, separator: "|", side: item}
train:
  objective: squared
