# Each case is a module of release_tests/cases/. Thresholds compare medians with a baseline from the same run:
#   max_ratio, min_ratio   plugin / baseline
#   max_excess             plugin - baseline, in the figure's unit
#   or_within_noise        also met if the difference is no larger than the baseline's own range

- name: trainer_save
  parameters: {layers: 4, width: 512, saves: 6, repeats: 2, megabytes_per_s: 50}
  thresholds:
    blocked: {max_ratio: 1.2}

- name: best_model_matrix

- name: distilgpt2
