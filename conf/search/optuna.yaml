kind: optuna # with -m, Optuna's TPE sampler chooses from each interval, range and choice
trials: 20 # in all; raise it and run the command again to go on
seed: ${seed}
random_trials: 6 # the first ones, which are drawn at random
prune: 0.5 # at evaluations 1, 2, 4, 8, ..., a trial stops if it is in this worst share of the earlier ones; 0 never
concurrency: null # trials under way at once; null is one for each group of ranks. The trials depend on it
