# Every key and its default comes from the schema: `harness --cfg job` prints them.
defaults:
  - schema
  - _self_
  - task: rmsnorm
  - hardware: auto
  - incumbent: all
  - timer: trace
  - env: default
  - candidate: none
  - gate: none
  - preset: null
  - sweep: null
