kind: optuna # with -m, Optuna's TPE sampler chooses from each interval, range and choice
trials: 20 # in all; raise it and run the command again to go on
seed: ${seed}
random_trials: 4 # the first ones, which are drawn at random
prune: 0.5 # a trial stops at an evaluation where it is among this worst share of the earlier trials; 0 never prunes
concurrency: null # trials under way at once; null is one for each group of ranks. The trials depend on it
