# One stage for each model, looping over its modes and batch sizes. The first stage writes each other stage's settings
# and a digest of its code to artifacts/inputs/, so a stage reruns when those or its artifacts change, and only then.
stages:
  settings:
    desc: Refuses bad settings before any long work, and hands each stage its own.
    cmd: python -m stages.settings
    deps: [params.yaml, conf, stages, src/lowtide]
    outs:
      - artifacts/inputs:
          persist: true # turns off the run cache, since the stage also clears away other models' artifacts

  load:
    foreach: ${model_files}
    do:
      cmd: python -m stages.load ${key}
      deps: ["artifacts/inputs/load/${key}.json", "${item}"]
      outs: ["artifacts/load/${key}"]

  profile:
    foreach: ${model_files}
    do:
      cmd: python -m stages.profile ${key}
      deps: ["artifacts/inputs/profile/${key}.json", "artifacts/load/${key}"]
      outs: ["artifacts/profile/${key}"]

  reorder:
    foreach: ${model_files}
    do:
      cmd: python -m stages.reorder ${key}
      deps: ["artifacts/inputs/reorder/${key}.json", "artifacts/load/${key}", "artifacts/profile/${key}"]
      outs: ["artifacts/reorder/${key}", "artifacts/times/${key}/reorder.json"]

  address:
    foreach: ${model_files}
    do:
      cmd: python -m stages.address ${key}
      deps:
        - artifacts/inputs/address/${key}.json
        - artifacts/load/${key}
        - artifacts/profile/${key}
        - artifacts/reorder/${key}
      outs: ["artifacts/address/${key}", "artifacts/times/${key}/address.json"]

  remat_spill:
    foreach: ${model_files}
    do:
      cmd: python -m stages.remat_spill ${key}
      deps:
        - artifacts/inputs/remat_spill/${key}.json
        - artifacts/load/${key}
        - artifacts/profile/${key}
        - artifacts/reorder/${key}
      outs: ["artifacts/remat_spill/${key}", "artifacts/times/${key}/remat_spill.json"]

  verify:
    foreach: ${model_files}
    do:
      cmd: python -m stages.verify ${key}
      deps:
        - artifacts/inputs/verify/${key}.json
        - artifacts/load/${key}
        - artifacts/profile/${key}
        - artifacts/address/${key}
        - artifacts/remat_spill/${key}
      outs: ["artifacts/verify/${key}"]

  breakdown:
    cmd: python -m stages.breakdown
    deps: [artifacts/inputs/breakdown.json, artifacts/load, artifacts/profile]
    outs: [results/profile]

  compare:
    foreach: ${compared}
    do:
      cmd: python -m stages.compare ${key}
      deps: ["artifacts/inputs/compare/${key}.json", "${item}"]
      outs: ["results/compare/${key}"]

  report:
    cmd: python -m stages.report
    deps:
      - artifacts/inputs/report.json
      - artifacts/load
      - artifacts/profile
      - artifacts/reorder
      - artifacts/address
      - artifacts/remat_spill
      - artifacts/verify
      - artifacts/times
    outs: [results/results.csv, results/report.html, results/plots, results/cases]
    metrics:
      - results/summary.json:
          persist: true # turns off the run cache, so that a run's last lines always count the failures

plots:
  - Median time added at each target:
      template: linear
      x: saving
      y:
        results/plots/remat_median.csv: overhead
        results/plots/spill_median.csv: overhead
        results/plots/joint_median.csv: overhead
        results/plots/tiles_median.csv: overhead
      x_label: share of the reordered peak to save
      y_label: added time over the step's (predicted)
  - Each case's time added against memory saved:
      template: scatter
      x: saving
      y:
        results/plots/remat.csv: overhead
        results/plots/spill.csv: overhead
        results/plots/joint.csv: overhead
        results/plots/tiles.csv: overhead
      x_label: share of the reordered peak saved
      y_label: added time over the step's (predicted)
  - Saved by reordering:
      template: bar_horizontal
      x: saving
      y:
        results/plots/order.csv: case
      x_label: share of eager's peak saved
