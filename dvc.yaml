# One stage for each model, looping over its modes and batch sizes. A stage depends on the settings that it reads and
# the code that it imports, and on nothing else; tests/stages/test_dvc.py holds it to that.
stages:
  settings:
    desc: Refuses bad settings before any long work.
    cmd: python -m stages.settings
    deps: [params.yaml, conf, stages/settings.py, stages/hydra_plugins]
    outs:
      - artifacts/settings.ok:
          persist: true # turns off the run cache, since the stage also clears away other models' artifacts

  load:
    foreach: ${models}
    do:
      cmd: python -m stages.load ${key}
      params: ["models.${key}", modes, batch_sizes, seq_len, optimizer, dtype, autocast, device]
      deps:
        - artifacts/settings.ok
        - stages/load.py
        - stages/cases.py
        - stages/common.py
        - src/lowtide/core
        - src/lowtide/capture
        - src/lowtide/zoo
      outs: ["artifacts/load/${key}"]

  profile:
    foreach: ${models}
    do:
      cmd: python -m stages.profile ${key}
      params: [profile, device]
      deps:
        - artifacts/load/${key}
        - stages/profile.py
        - stages/common.py
        - src/lowtide/core
        - src/lowtide/capture
        - src/lowtide/device
        - src/lowtide/measure
      outs: ["artifacts/profile/${key}"]

  reorder:
    foreach: ${models}
    do:
      cmd: python -m stages.reorder ${key}
      params: [solver, reorder]
      deps:
        - artifacts/load/${key}
        - artifacts/profile/${key}
        - stages/reorder.py
        - stages/solving.py
        - stages/common.py
        - src/lowtide/core
        - src/lowtide/solve
      outs: ["artifacts/reorder/${key}"]

  address:
    foreach: ${models}
    do:
      cmd: python -m stages.address ${key}
      params: [solver, address]
      deps:
        - artifacts/load/${key}
        - artifacts/profile/${key}
        - artifacts/reorder/${key}
        - stages/address.py
        - stages/solving.py
        - stages/common.py
        - src/lowtide/core
        - src/lowtide/solve
      outs: ["artifacts/address/${key}"]

  remat_spill:
    foreach: ${models}
    do:
      cmd: python -m stages.remat_spill ${key}
      params: [solver, remat_spill, address.gap]
      deps:
        - artifacts/load/${key}
        - artifacts/profile/${key}
        - artifacts/reorder/${key}
        - stages/remat_spill.py
        - stages/solving.py
        - stages/common.py
        - src/lowtide/core
        - src/lowtide/solve
        - src/lowtide/report/case.py
      outs: ["artifacts/remat_spill/${key}"]

  verify:
    foreach: ${models}
    do:
      cmd: python -m stages.verify ${key}
      params: [verify, "models.${key}", seq_len, optimizer, dtype, autocast, device]
      deps:
        - artifacts/load/${key}
        - artifacts/profile/${key}
        - artifacts/address/${key}
        - artifacts/remat_spill/${key}
        - stages/verify.py
        - stages/points.py
        - stages/cases.py
        - stages/common.py
        - src/lowtide/core
        - src/lowtide/capture
        - src/lowtide/device
        - src/lowtide/measure
        - src/lowtide/runtime
        - src/lowtide/zoo
        - src/lowtide/report/case.py
      outs: ["artifacts/verify/${key}"]

  report:
    cmd: python -m stages.report
    params: [models, remat_spill.savings]
    deps:
      - artifacts/load
      - artifacts/profile
      - artifacts/reorder
      - artifacts/address
      - artifacts/remat_spill
      - artifacts/verify
      - stages/report.py
      - stages/points.py
      - stages/common.py
      - src/lowtide/core
      - src/lowtide/report
    outs: [results/results.csv, results/report.html, results/plots]
    metrics:
      - results/summary.json:
          persist: true # turns off the run cache, so that a run's last lines always count the failures

plots:
  - Time added against memory saved:
      template: scatter
      x: saving
      y:
        results/plots/remat.csv: overhead
        results/plots/spill.csv: overhead
        results/plots/joint.csv: overhead
      x_label: share of the reordered peak saved
      y_label: added time over the step's (predicted)
  - Saved by reordering:
      template: bar_horizontal
      x: saving
      y:
        results/plots/order.csv: case
      x_label: share of eager's peak saved
