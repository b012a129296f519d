"""Other trainers' configs and weights: oxidizr, krill and Oleander."""
